"""Which source each row of a mixture comes from. It follows from the row's number alone."""

import heapq
import math
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

_ROWS_BETWEEN_COUNTS = 256


def as_fraction(share: float) -> Fraction:
    """Read 0.7 as 7/10, and 0.3333333333333333 as 1/3."""
    return Fraction(share).limit_denominator(10**9)


class Interleaving:
    """After any number of rows, each source is less than one row off its share.

    A source's next row is due when its share would otherwise be a whole row ahead, and may be
    taken once its share has passed the row before. Of those that may, the one due first is taken
    (Balinski and Young's quota method). The pattern repeats when every share is a whole number.
    """

    def __init__(self, shares: Sequence[Fraction]) -> None:
        parts = [share / sum(shares) for share in shares]
        self._period = math.lcm(*(part.denominator for part in parts))
        self._weights = [int(part * self._period) for part in parts]
        self._sources, self._taken = array("I"), [0] * len(parts)
        self._counts = [np.zeros(len(parts), np.int64)]
        self._spacing = max(_ROWS_BETWEEN_COUNTS, len(parts))
        self._waiting = [(0, source) for source, part in enumerate(parts) if part]
        self._ready: list[tuple[int, int]] = []

    def _extend(self, rows: int) -> None:
        period, weights, taken = self._period, self._weights, self._taken
        for row in range(len(self._sources), rows):
            while self._waiting and self._waiting[0][0] <= row:
                source = heapq.heappop(self._waiting)[1]
                due = -(-(taken[source] + 1) * period // weights[source])
                heapq.heappush(self._ready, (due, source))
            source = heapq.heappop(self._ready)[1]
            taken[source] += 1
            heapq.heappush(self._waiting, (taken[source] * period // weights[source], source))
            self._sources.append(source)
            if (row + 1) % self._spacing == 0:
                self._counts.append(np.array(taken))

    def __getitem__(self, row: int) -> tuple[int, int]:
        """Return a row's source, and how many rows that has given before."""
        periods, place = divmod(row, self._period)
        self._extend(place + 1)
        source, known = self._sources[place], place // self._spacing
        since = self._sources[known * self._spacing : place].count(source)
        return source, periods * self._weights[source] + self._counts[known].item(source) + since

    def counts(self, rows: int) -> list[int]:
        """Return how many of the first rows each source gives."""
        periods, place = divmod(rows, self._period)
        self._extend(place)
        known = place // self._spacing
        recent = np.array(self._sources[known * self._spacing : place], np.int64)
        within = self._counts[known] + np.bincount(recent, minlength=len(self._weights))
        return [periods * w + n for w, n in zip(self._weights, within.tolist(), strict=True)]


class ShareSchedule:
    """Shares that change at given rows, the first at row 0. Each source goes on where it was."""

    def __init__(self, shares_from_row: Mapping[int, Sequence[Fraction]]) -> None:
        self._starts = sorted(shares_from_row)
        self._phases = [Interleaving(shares_from_row[start]) for start in self._starts]
        self._before = [[0] * len(shares_from_row[0])]

    def _phase_of(self, row: int) -> int:
        phase = bisect_right(self._starts, row) - 1
        for ended in range(len(self._before) - 1, phase):
            self._before.append(self._counts(ended, self._starts[ended + 1]))
        return phase

    def _counts(self, phase: int, rows: int) -> list[int]:
        within = self._phases[phase].counts(rows - self._starts[phase])
        return [a + b for a, b in zip(self._before[phase], within, strict=True)]

    def __getitem__(self, row: int) -> tuple[int, int]:
        phase = self._phase_of(row)
        source, count = self._phases[phase][row - self._starts[phase]]
        return source, self._before[phase][source] + count

    def counts(self, rows: int) -> list[int]:
        return self._counts(self._phase_of(rows), rows)
