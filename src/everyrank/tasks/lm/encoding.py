"""Samples to tokens, with a mark on those that the loss is taken on."""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from everyrank.data.shards.codec import Sample
from everyrank.data.tokens.reader import IDS
from everyrank.tasks.language.chats import Chats, naming
from everyrank.tasks.language.packing import NO_TARGET, Segment
from everyrank.tasks.lm.documents import DocumentTokenizer
from everyrank.utils.errors import DataError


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


class Encoder:
    def __init__(
        self, tokenizer: Any, chats: Chats, width: int, special_strings: str = "auto"
    ) -> None:
        self._chats, self._width = chats, width
        self.documents = DocumentTokenizer(tokenizer, chats, special_strings)
        self._long_documents: dict[bytes, np.ndarray] = {}

    def _without_end(self, text: str) -> str:
        return text[: self.documents.length_without_end(text)]

    def _document(self, sample: Sample) -> np.ndarray:
        """One that fills several rows is kept, or each row would tokenize all of it again."""
        key = xxhash.xxh128_digest(sample["text"].encode(errors="backslashreplace"))
        if key in self._long_documents:
            return self._long_documents[key]
        pieces = [piece for piece, _ in self.documents.stream([sample], cores=1)]
        tokens = np.concatenate(pieces).astype(np.int32)
        if len(tokens) > 2 * self._width:
            self._long_documents[key] = tokens
        return tokens

    def _completion(self, text: str, loss_from: int) -> Encoded:
        as_text = self.documents.is_plain_text(text)
        ids, ends = self._chats.tokenize(self._without_end(text), True, True, as_text)
        return Encoded(np.array([*ids, self._chats.end_token]), np.append(ends > loss_from, True))

    def encode_or_refuse(self, sample: Sample) -> Encoded:
        """Raise `BadFile` with the reason alone."""
        if IDS in sample:
            return Encoded(sample[IDS])
        if "question" in sample or "messages" in sample:
            if "question" in sample and "answer" not in sample:
                raise DataError(
                    "lm trains on the answers, and these prompts have none. Name their field with "
                    "the dataset's key  answer:"
                )
            answer = sample["answer"] if "question" in sample else None
            return Encoded(*self._chats.with_answers_marked(self._chats.chat_of(sample, answer)))
        if "loss_from" in sample:
            return self._completion(sample["text"], sample["loss_from"])
        return Encoded(self._document(sample))

    def encode(self, sample: Sample) -> Encoded:
        with naming(sample):
            return self.encode_or_refuse(sample)

    def prompt(self, sample: Sample) -> list[int]:
        """Return what a completion follows: a document, or a chat without its last answer."""
        with naming(sample):
            if "question" not in sample and "messages" not in sample:
                text = self._without_end(sample["text"][: sample.get("loss_from")])
                ids, _ = self._chats.tokenize(
                    text, True, as_text=self.documents.is_plain_text(text)
                )
                return ids or [self._chats.end_token]
            chat = self._chats.chat_of(sample)
            return self._chats.prompt(
                chat.up_to(-1) if chat.messages[-1]["role"] == "assistant" else chat
            )
