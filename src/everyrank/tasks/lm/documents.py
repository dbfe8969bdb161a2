"""Tokenizes documents, on several cores, and long ones in overlapping windows.

A tokenizer needs some hundred bytes for each character that it is given at once. Two windows are
joined only where they have the same tokens at the same places, so the result is that of the whole.
"""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from everyrank.data.shards.codec import KEY, Sample
from everyrank.data.sources.workers import in_order
from everyrank.tasks.language.chats import Chats, naming
from everyrank.utils.errors import BadFile
from everyrank.utils.storage import digest_of

WINDOW = 1 << 16
OVERLAP = 1 << 9
"""Both are in characters. A window reaches this far into each of its neighbours."""
_DOCUMENTS_AT_ONCE = 1024


class _Window(NamedTuple):
    sample: Sample
    begin: int
    end: int
    length: int
    """Of the document's text, without an end token."""

    @property
    def text(self) -> str:
        return self.sample["text"][self.begin : self.end]


class _Tokens(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray | None
    """Where each ends in the window's text. A whole document needs none."""


class DocumentTokenizer:
    def __init__(self, tokenizer: Any, chats: Chats, special_strings: str = "auto") -> None:
        self._special_strings = special_strings
        added = tokenizer.added_tokens_decoder.values()
        self.special = tuple(token.content for token in added if token.special)
        self._tokenizer, self._chats, self._end_text = tokenizer, chats, tokenizer.eos_token
        # A few classes do more to a text than hand it to the `tokenizers` library.
        self._is_plain = all(
            getattr(type(tokenizer), method) is getattr(PreTrainedTokenizerFast, method)
            for method in ("__call__", "_encode_plus")
        )

    @cached_property
    def dtype(self) -> str:
        largest = max(self._chats.end_token, *self._tokenizer.get_vocab().values())
        return "<u2" if largest < 1 << 16 else "<u4"

    @cached_property
    def _backend(self) -> Any:
        self._chats.tokenize(
            "", True
        )  # This turns off the truncation and padding that it may have.
        return self._tokenizer.backend_tokenizer

    @cached_property
    def digest(self) -> str | None:
        """Of all that decides the tokens. None if some of that is in the tokenizer's class."""
        if not self._is_plain:
            return None
        backend = self._backend
        parts = [json.loads(backend.to_str()), self._special_strings]
        return digest_of([*parts, self._end_text, self._chats.end_token, tokenizers.__version__])

    @cached_property
    def _works_in_windows(self) -> bool:
        """A Unigram model breaks ties by rounded sums that run over all the text before."""
        return self._is_plain and not isinstance(self._backend.model, tokenizers.models.Unigram)

    def is_plain_text(self, text: str) -> bool:
        """`<s>` in a web page is no start token. A text that starts with one is in their format."""
        if self._special_strings == "auto":
            return not text.startswith(self.special)
        return self._special_strings == "text"

    def length_without_end(self, text: str) -> int:
        """The end token is added to every text, so one that it has already is left out."""
        end = len(text)
        while end and text[end - 1].isspace():
            end -= 1
        has_it = self._end_text and text.endswith(self._end_text, 0, end)
        return end - len(self._end_text) if has_it else len(text)

    def _windows(self, sample: Sample) -> Iterator[_Window]:
        length = self.length_without_end(sample["text"])
        count = length // WINDOW if length >= 2 * WINDOW and self._works_in_windows else 1
        for number in range(count):
            end = length if number == count - 1 else (number + 1) * WINDOW + OVERLAP
            yield _Window(sample, max(0, number * WINDOW - OVERLAP), end, length)

    def _tokenize(self, text: str, is_whole: bool, as_text: bool) -> _Tokens:
        if is_whole and self._is_plain:
            self._backend.encode_special_tokens = as_text
            encoding = self._backend.encode_batch_fast([text])[0]
            ids = encoding.ids
            if len(ids) > 1 and (ids[0] == ids[1] or ids[-1] == self._chats.end_token):
                ids = ids[self._chats.without_repeats(ids, encoding.special_tokens_mask)]
            return _Tokens(np.array(ids, self.dtype), None)
        ids, ends = self._chats.tokenize(text, True, not is_whole, as_text)
        return _Tokens(np.array(ids, self.dtype), None if is_whole else ends)

    def _tokenized(
        self, samples: Iterable[Sample], cores: int
    ) -> Iterator[tuple[_Window, _Tokens]]:
        sent: deque[_Window] = deque()

        def batches() -> Iterator[list[tuple[str, bool, bool]]]:
            batch, size = [], 0
            for window in (window for sample in samples for window in self._windows(sample)):
                sent.append(window)
                is_whole = window.end - window.begin == window.length
                batch.append((window.text, is_whole, self.is_plain_text(window.sample["text"])))
                size += window.end - window.begin
                if size >= 4 * WINDOW or len(batch) == _DOCUMENTS_AT_ONCE:
                    yield batch
                    batch, size = [], 0
            yield batch

        def work(given: list[list[tuple[str, bool, bool]]]) -> list[_Tokens]:
            return [self._tokenize(*entry) for entry in given[0]]

        # The processes take the cores, so the library must not start threads on them too.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        for found in in_order(work, batches(), 1, cores):
            yield from ((sent.popleft(), tokens) for tokens in found)

    def stream(
        self, samples: Iterable[Sample], cores: int
    ) -> Iterator[tuple[np.ndarray, int | None]]:
        """Yield the tokens in pieces, each with its sample's key if it ends that, or else None."""
        end_token = np.array([self._chats.end_token], self.dtype)
        windows = self._tokenized(samples, cores)
        for window, tokens in windows:
            done = 0
            while window.end < window.length:
                following, its_tokens = next(windows)
                if seam := _seam(window, tokens, following, its_tokens):
                    yield tokens.ids[done : seam[0]], None
                    window, tokens, done = following, its_tokens, seam[1]
                    continue
                # As in a long run of one letter. Doubling keeps the work in proportion to the text.
                wanted = 2 * window.end - window.begin
                while following.end < min(wanted, window.length):
                    following = next(windows)[0]
                window = window._replace(end=following.end)
                tokens = self._tokenize(
                    window.text, False, self.is_plain_text(window.sample["text"])
                )
            if not len(tokens.ids):
                with naming(window.sample):
                    raise BadFile("the tokenizer finds no token in it")
            yield np.concatenate([tokens.ids[done:], end_token]), int(window.sample.get(KEY, 0))


def _seam(left: _Window, ours: _Tokens, right: _Window, theirs: _Tokens) -> tuple[int, int] | None:
    """Return where each window's tokens reach the middle of their overlap, if they agree there."""
    middle = np.array([right.begin + OVERLAP // 2, left.end - OVERLAP // 2])
    if left.sample["text"][slice(*middle)].isspace():  # Its end may decide how it is split.
        return None
    found = []
    for window, (ids, ends) in ((left, ours), (right, theirs)):
        assert ends is not None
        first, stop = np.searchsorted(ends, middle - window.begin).tolist()
        found.append((first, np.stack([ids[first:stop], ends[first:stop] + window.begin])))
    (here, shared), (there, other) = found
    return (here, there) if shared.shape[1] > 1 and np.array_equal(shared, other) else None
