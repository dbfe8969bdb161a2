"""Questions and chats to tokens, in one form for training and for sampling."""

import os
from typing import Any

import numpy as np

from everyrank.tasks.language.settings import LanguageModel
from everyrank.utils.errors import BadFile, describe

Messages = list[dict[str, Any]]


class Chats:
    def __init__(self, tokenizer: Any, wanted: LanguageModel, stop_tokens: list[int]) -> None:
        self._tokenizer, self._wanted, self._stop_tokens = tokenizer, wanted, stop_tokens
        self._has_template = bool(tokenizer.chat_template)
        self.end_token = (
            stop_tokens[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        )

    def with_system_prompt(self, messages: Messages) -> Messages:
        """A chat that has its own keeps it."""
        if not self._wanted.system_prompt or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._wanted.system_prompt}, *messages]

    def asking(self, question: str) -> Messages:
        return self.with_system_prompt([{"role": "user", "content": question}])

    def _without_template(self, messages: Messages) -> str:
        text, before = "", None
        for message in messages:
            if message["role"] == "assistant":
                text += f"\n{message['content']}{self._tokenizer.decode([self.end_token])}"
            else:
                text += ("\n\n" if before else "") + message["content"]
            before = message
        return text

    def _text(self, messages: Messages, as_prompt: bool) -> str:
        if not self._has_template:
            return self._without_template(messages) + ("\n" if as_prompt else "")
        from jinja2 import TemplateError

        options: dict[str, Any] = {
            "add_generation_prompt": as_prompt,
            "enable_thinking": self._wanted.thinking,
        }
        options["strftime_now"] = self._wanted.template_date.strftime
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except TemplateError as error:
            raise BadFile(f"the model's chat template refuses it ({describe(error)})") from error

    def _encode(self, text: str, **options: Any) -> Any:
        special = not self._has_template  # A template writes them itself.
        return self._tokenizer(text, add_special_tokens=special, verbose=False, **options)

    def prompt(self, messages: Messages) -> list[int]:
        return self._encode(self._text(messages, as_prompt=True))["input_ids"]

    def _answer_at(self, text: str, messages: Messages, turn: int) -> tuple[int, int]:
        """Return the characters from where the model would begin to write to its words' end."""
        if turn == 0:
            raise BadFile("it begins with the assistant, and so has nothing to answer")
        prompt = self._text(messages[:turn], as_prompt=True)
        start = len(os.path.commonprefix([text, prompt]))  # noqa: RUF071
        # Some templates drop the thinking of earlier turns.
        asked, said = (
            m["content"].rpartition("</think>")[2].strip() for m in messages[turn - 1 : turn + 1]
        )
        found = text.find(said, start)
        if found < 0 or (messages[turn - 1]["role"] == "user" and asked not in text[:start]):
            raise BadFile(
                f"the chat template rewrites it, so that message {turn + 1} cannot be told from "
                "the others"
            )
        return start, found + len(said)

    def with_answers_marked(self, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens up to the last answer's end, and which of them the assistant wrote.

        An answer includes the token that ends it, or the model would never learn to stop.
        """
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            tokens = np.array(self.prompt(messages))
            return tokens, np.zeros(len(tokens), bool)
        text = self._text(messages[: turns[-1] + 1], as_prompt=False)
        encoded = self._encode(text, return_offsets_mapping=True)
        ends = np.maximum.accumulate([end for _, end in encoded["offset_mapping"]])
        spans = [self._answer_at(text, messages, turn) for turn in turns]
        firsts = [int(np.searchsorted(ends, start, side="right")) for start, _ in spans]
        # The last answer gets an end token, unless the template has given it one before that.
        tokens = np.array([*encoded["input_ids"], self.end_token])
        is_stop, is_answer = np.isin(tokens, self._stop_tokens), np.zeros(len(tokens), bool)
        for first, (_, end), limit in zip(firsts, spans, [*firsts[1:], len(tokens)], strict=True):
            after_words = max(first, int(np.searchsorted(ends, end)) + 1)
            stops = np.flatnonzero(is_stop[after_words:limit])
            last = after_words + (int(stops[0]) + 1 if len(stops) else 0)
            is_answer[first:last] = True
        return tokens[:last], is_answer[:last]
