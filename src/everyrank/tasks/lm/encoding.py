"""Samples to tokens, with a mark on those that the loss is taken on."""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from everyrank.data.shards.codec import Sample
from everyrank.tasks.language.chats import Chats, Messages
from everyrank.tasks.language.packing import NO_TARGET, Segment
from everyrank.utils.errors import BadFile, DataError

_CHARACTERS_SHOWN = 50


class Encoded(NamedTuple):
    tokens: np.ndarray
    is_scored: np.ndarray | None = None
    """None if all of them are."""

    def segment(self, start: int, stop: int) -> Segment:
        """The last target lies past `stop`, so that a sample cut between rows loses none."""
        following = slice(start + 1, stop + 1)
        targets = self.tokens[following]
        if self.is_scored is not None:
            targets = np.where(self.is_scored[following], targets, NO_TARGET)
        return Segment(self.tokens[start:stop], targets)


def name_of(sample: Sample) -> str:
    """Return what finds a sample in its source."""
    asked = [m["content"] for m in sample.get("messages", ()) if m["role"] != "system"]
    words = sample.get("text") or sample.get("question") or "".join(asked)
    return str(sample.get("source") or repr(words[:_CHARACTERS_SHOWN]))


class Encoder:
    def __init__(self, tokenizer: Any, chats: Chats, width: int) -> None:
        self._tokenizer, self._chats, self._width = tokenizer, chats, width
        self._long_documents: dict[bytes, np.ndarray] = {}

    def _document(self, text: str) -> np.ndarray:
        """One that fills several rows is kept, or each row would tokenize all of it again."""
        key = xxhash.xxh128_digest(text.encode(errors="backslashreplace"))
        if key in self._long_documents:
            return self._long_documents[key]
        ids, end = self._tokenizer(text, verbose=False)["input_ids"], self._chats.end_token
        tokens = np.array(ids if len(ids) > 1 and ids[-1] == end else [*ids, end], np.int32)
        if len(tokens) < 2:
            raise BadFile("the tokenizer finds no token in it")
        if len(tokens) > 2 * self._width:
            self._long_documents[key] = tokens
        return tokens

    def _messages(self, sample: Sample) -> Messages:
        if "messages" in sample:
            return self._chats.with_system_prompt(sample["messages"])
        answer = {"role": "assistant", "content": sample["answer"]}
        return [*self._chats.asking(sample["question"]), answer]

    def encode(self, sample: Sample) -> Encoded:
        try:
            if "text" in sample:
                return Encoded(self._document(sample["text"]))
            return Encoded(*self._chats.with_answers_marked(self._messages(sample)))
        except BadFile as error:
            raise DataError(f"the sample {name_of(sample)}: {error}. Mend or remove it.") from error

    def prompt(self, sample: Sample) -> list[int]:
        """Return what a completion follows: a document, or a chat without its last answer."""
        if "text" in sample:
            return self.encode(sample).tokens[:-1].tolist()
        messages = self._messages(sample)
        return self._chats.prompt(
            messages[:-1] if messages[-1]["role"] == "assistant" else messages
        )
