"""The epochs of a mixture, whose rows are those of its sources in given shares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from everyrank.core.rows import Positions, Rows, Span
from everyrank.core.sampler import Epochs
from everyrank.core.shares import ShareSchedule


class Source(NamedTuple):
    epochs: Epochs
    rows: int
    """In one of its own epochs."""
    first_position: int
    """Where its dataset begins, when all are laid end to end."""


@dataclass(frozen=True)
class Mixture:
    """Each source goes through epochs of its own, whatever those of the mixture are."""

    sources: Sequence[Source]
    shares: ShareSchedule
    rows_per_epoch: int

    def rows(self, epoch: int) -> Rows:
        return _MixedRows(self, (epoch - 1) * self.rows_per_epoch)

    def spans(self, epoch: int, first: int, stop: int, checked: int) -> Iterator[Positions]:
        before = (epoch - 1) * self.rows_per_epoch
        drawn = (self.shares.counts(before + row) for row in (first + checked, stop))
        for source, since, until in zip(self.sources, *drawn, strict=True):
            while since < until:
                passes, done = divmod(since, source.rows)
                end = min(source.rows, done + until - since)
                for spans in source.epochs.spans(passes + 1, 0, end, done):
                    yield spans + np.array([[source.first_position], [0], [0]])
                since += end - done


@dataclass(frozen=True)
class _MixedRows:
    mixture: Mixture
    rows_before: int

    def __len__(self) -> int:
        return self.mixture.rows_per_epoch

    def __getitem__(self, row: int) -> list[Span]:
        number, drawn = self.mixture.shares[self.rows_before + row]
        source = self.mixture.sources[number]
        passes, place = divmod(drawn, source.rows)
        return [
            Span(source.first_position + position, start, stop)
            for position, start, stop in source.epochs.rows(passes + 1)[place]
        ]
