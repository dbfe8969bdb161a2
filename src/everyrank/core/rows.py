"""An epoch as a list of rows, planned from the index alone.

A row is what a batch counts: one whole sample, or tokens from one sample or several.
Any row can be looked up directly, which is why resuming needs no loader state.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from everyrank.core.order import permutation

Positions = NDArray[np.int64]
_ROWS_AT_ONCE = 1 << 16


class Span(NamedTuple):
    position: int
    """The sample's place in its split."""
    start: int
    stop: int


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> list[Span]: ...


class Numbers(Protocol):
    """An array of integers, in memory or on disk."""

    def __len__(self) -> int: ...

    def item(self, place: int, /) -> int: ...


class WholeSamples:
    """One sample a row. `lengths` holds the length of each sample of `order`, here and below."""

    def __init__(self, order: Positions, lengths: Positions) -> None:
        self._order, self._lengths = order, lengths

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, row: int) -> list[Span]:
        return [Span(self._order.item(row), 0, self._lengths.item(row))]

    def spans(self, rows: slice) -> Positions:
        order = self._order[rows]
        return np.stack([order, np.zeros_like(order), self._lengths[rows]])


class Packed:
    """Samples laid end to end and cut every `width` tokens. Only the last row can be short."""

    def __init__(self, order: Positions, lengths: Positions, width: int) -> None:
        self.order: Numbers = order
        self.starts: Numbers = np.concatenate([[0], np.cumsum(lengths)])
        self._width = width

    @classmethod
    def from_arrays(cls, order: Numbers, starts: Numbers, width: int) -> "Packed":
        rows = cls.__new__(cls)
        rows.order, rows.starts, rows._width = order, starts, width
        return rows

    def __len__(self) -> int:
        return -(-self.starts.item(len(self.order)) // self._width)

    def __getitem__(self, row: int) -> list[Span]:
        at, start_of, count = row * self._width, self.starts.item, len(self.order)
        end = min(at + self._width, start_of(count))
        piece = bisect_right(range(count), at, key=start_of) - 1
        spans = []
        while at < end:
            first, stop = start_of(piece), min(end, start_of(piece + 1))
            spans.append(Span(self.order.item(piece), at - first, stop - first))
            at, piece = stop, piece + 1
        return spans


class Windows:
    """Each sample alone, in consecutive windows of up to `width` tokens."""

    def __init__(self, order: Positions, lengths: Positions, width: int) -> None:
        self._order, self._lengths, self._width = order, lengths, width
        self._first_rows = np.concatenate([[0], np.cumsum(-(-lengths // width))])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __getitem__(self, row: int) -> list[Span]:
        piece = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        start = (row - self._first_rows.item(piece)) * self._width
        stop = min(start + self._width, self._lengths.item(piece))
        return [Span(self._order.item(piece), start, stop)]


class Shuffled:
    """The same rows in a seeded order, so that a step sees many samples and not one long one."""

    def __init__(self, rows: Rows, *seed_parts: object) -> None:
        self.rows = rows
        self.places: Numbers = permutation(len(rows), *seed_parts)

    @classmethod
    def from_arrays(cls, rows: Rows, places: Numbers) -> "Shuffled":
        shuffled = cls.__new__(cls)
        shuffled.rows, shuffled.places = rows, places
        return shuffled

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> list[Span]:
        return self.rows[self.places.item(row)]


def first_spans(rows: Rows, count: int, skipped: int = 0) -> Iterator[Positions]:
    """Yield the positions, starts and stops in the first rows, a few rows at a time."""
    for first in range(skipped, count, _ROWS_AT_ONCE):
        stop = min(first + _ROWS_AT_ONCE, count)
        if type(rows) is WholeSamples:
            yield rows.spans(slice(first, stop))
        else:
            spans = [span for row in range(first, stop) for span in rows[row]]
            yield np.array(spans, np.int64).reshape(-1, 3).T
