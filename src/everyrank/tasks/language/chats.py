"""Questions and chats to tokens, in one form for training and for sampling."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from everyrank.data.shards.codec import KEY, Sample
from everyrank.data.sources.text.chats import Message
from everyrank.tasks.language.settings import LanguageModel
from everyrank.tasks.language.templates import Chat, Rendered, Template, common_length
from everyrank.utils.errors import BadFile, DataError

_CHARACTERS_SHOWN = 50
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")


def name_of(sample: Sample) -> str:
    """Return what finds a sample in its source: its first words, and its file or its number."""
    asked = [m["content"] for m in sample.get("messages", ()) if m["role"] != "system"]
    texts = (*map(sample.get, ("question", "text", "prompt")), " ".join(filter(None, asked)))
    words = next((text for text in texts if text and isinstance(text, str)), "")
    place = sample.get("source") or (KEY in sample and f"number {int(sample[KEY]) + 1:,}")
    return repr(words[:_CHARACTERS_SHOWN]) + (f" ({place})" if place else "")


@contextmanager
def naming(sample: Sample) -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        raise DataError(f"the sample {name_of(sample)}: {error}. Mend or remove it.") from error


def _is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


class Chats:
    def __init__(self, tokenizer: Any, wanted: LanguageModel, stop_tokens: list[int]) -> None:
        self._tokenizer, self._wanted, self._stop_tokens = tokenizer, wanted, stop_tokens
        self.end_token = (
            stop_tokens[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        )
        self._template = Template(tokenizer, wanted, self.end_token)
        self._special_tokens = list(tokenizer.added_tokens_decoder)
        self._stop_texts = tuple(
            text
            for token in stop_tokens
            if token >= 0 and (text := tokenizer.decode([token])).strip()
            if token in self._special_tokens
        )

    def _without_special_tokens(self, message: Message) -> Message:
        """Data that was prepared for another trainer may have those that a template adds."""
        content, first = message["content"], self._tokenizer.bos_token
        if self._template.exists and first:
            content = content.removeprefix(first)
        if self._template.exists or message["role"] == "assistant":
            for stop in self._stop_texts:
                if content.rstrip().endswith(stop):
                    content = content.rstrip().removesuffix(stop)
        return message | {"content": content}

    def chat_of(self, sample: Sample, answer: str | None = None) -> Chat:
        """Return a sample's messages, after `system_prompt` unless they have their own."""
        messages = list(sample.get("messages") or [{"role": "user", "content": sample["question"]}])
        if self._wanted.system_prompt and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": self._wanted.system_prompt})
        if answer is not None:
            messages = [m | {"weight": 0} if _is_scored(m) else m for m in messages]
            messages.append({"role": "assistant", "content": answer})
        messages = list(map(self._without_special_tokens, messages))
        return Chat(messages, sample.get("tools"), sample.get("chat_template_kwargs"))

    def tokenize(
        self, text: str, add_special_tokens: bool, with_ends: bool = False, as_text: bool = False
    ) -> tuple[list[int], np.ndarray]:
        """Return the tokens, and if wanted where each ends in the text.

        A first token that the text has is not added again. No end token is added.
        With `as_text`, a special token's string is ordinary text.
        """
        encoded = self._tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_special_tokens_mask=True,
            return_offsets_mapping=with_ends,
            verbose=False,
            split_special_tokens=as_text,
        )
        kept = self.without_repeats(encoded["input_ids"], encoded["special_tokens_mask"])
        ends = [end for _, end in encoded["offset_mapping"][kept]] if with_ends else []
        return encoded["input_ids"][kept], np.maximum.accumulate(np.array(ends, np.int64))

    def without_repeats(self, ids: list[int], is_added: list[int]) -> slice:
        """Leave out an added first token that the text has too, and an added end token."""
        first = int(len(ids) > 1 and ids[0] == ids[1] and is_added[0] and not is_added[1])
        return slice(
            first, len(ids) - (len(ids) > 1 and ids[-1] == self.end_token and is_added[-1])
        )

    def prompt(self, chat: Chat) -> list[int]:
        text = Rendered.of(self._template, chat, as_prompt=True).text
        return self.tokenize(text, not self._template.exists)[0]  # A template writes them itself.

    def conversation(self, chat: Chat) -> list[int]:
        """Return all tokens of a chat that ends with an answer."""
        text = Rendered.of(self._template, chat, as_prompt=False).text
        has_template = self._template.exists
        return self.tokenize(text, not has_template)[0] + [self.end_token] * (not has_template)

    def _answer_at(self, rendered: Rendered, turn: int) -> tuple[int, int, int]:
        """Return where the model would begin to write, where its words end, and the next begin."""
        if turn == 0:
            raise BadFile("it begins with the assistant, and so has nothing to answer")
        text, own = rendered.text, [part for part in rendered.parts if part.message == turn]
        first = min((part.start for part in own), default=len(text))
        earlier = [p for p in rendered.parts if 0 <= p.message < turn and p.end <= first]
        before = max(earlier, key=lambda part: part.end, default=None)
        after_it, number = (before.end, before.message) if before else (0, -2)
        header = rendered.ending(turn, as_prompt=True, after_message=number)
        shared = header[: common_length(text[after_it:], header)]
        if shared != header:  # A prompt's <think> and an answer's <tool_call> begin alike.
            shared = _HALF_A_TAG.sub("", shared)
        start = min(first, after_it + len(shared))
        is_rewritten = any(text[p.start : p.end] != p.text for p in own if p.kind == "text")
        if is_rewritten:
            raise BadFile(
                f"the chat template rewrites it, so that message {turn + 1} cannot be told from "
                "the others"
            )
        end = max((part.end for part in own), default=start)
        later = (p.start for p in rendered.parts if p.message > turn and p.start >= end)
        return start, end, min(later, default=len(text))

    def with_answers_marked(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens up to the last answer's end, and which of them the assistant wrote.

        An answer includes the token that ends it, or the model would never learn to stop.
        """
        turns = [n for n, message in enumerate(chat.messages) if _is_scored(message)]
        if not turns:
            tokens = np.array(self.prompt(chat))
            return tokens, np.zeros(len(tokens), bool)
        rendered = Rendered.of(self._template, chat.up_to(turns[-1] + 1), as_prompt=False)
        ids, ends = self.tokenize(rendered.text, not self._template.exists, with_ends=True)
        # The last answer gets an end token, unless the template has given it one before that.
        tokens = np.array([*ids, self.end_token])
        is_stop, is_special = (
            np.isin(tokens, t) for t in (self._stop_tokens, self._special_tokens)
        )
        is_answer = np.zeros(len(tokens), bool)

        def tokens_before(place: int) -> int:
            return int(np.searchsorted(ends, place, side="right"))

        for turn in turns:
            start, end, next_start = self._answer_at(rendered, turn)
            first = tokens_before(start)
            last = max(first, int(np.searchsorted(ends, end)) + 1)
            gap = slice(last, len(tokens) if turn == turns[-1] else tokens_before(next_start))
            if is_stop[gap].any():
                last += int(is_stop[gap].argmax()) + 1
            elif chat.messages[turn].get("tool_calls"):  # A call has special tokens of its own.
                closing = rendered.ending(turn + 1, as_prompt=False, after_message=turn).rstrip()
                last = max(last, tokens_before(end + common_length(rendered.text[end:], closing)))
            elif is_special[gap].any():  # A base model's template ends turns with another token.
                last += int(is_special[gap].argmax()) + 1
            is_answer[first:last] = True
            for part in rendered.parts:  # Gemma 4 puts results between an answer's calls and words.
                if part.message != turn and start < part.start < end:
                    is_answer[tokens_before(part.start) : tokens_before(part.end)] = False
        return tokens[:last], is_answer[:last]
