"""Which rows of an epoch make up each step and micro-batch, whatever the number of ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from everyrank.core.order import permutation
from everyrank.core.rows import Positions, Rows, WholeSamples, first_spans


def cut(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@dataclass(frozen=True)
class StepPlan:
    """Steps and epochs count from 1. An epoch's last step may be short, and is never filled up."""

    rows_per_epoch: int
    global_batch: int
    micro_batch: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows_per_epoch / self.global_batch)

    def epoch_of(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch + 1

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def local_indices(self, step: int, rank: int, ranks: int) -> range:
        """Return the indices in a step of the micro-batches that one rank runs."""
        return range(rank, len(self.micro_batches(step)), ranks)

    def micro_batches(self, step: int) -> list[range]:
        first = (step - 1) % self.steps_per_epoch * self.global_batch
        rows = range(first, min(first + self.global_batch, self.rows_per_epoch))
        return cut(rows, self.micro_batch)


class StepRows(NamedTuple):
    number: int
    """Counted from 1, as epochs are."""
    epoch: int
    rows: Rows
    """Those of the whole epoch."""
    micro_batches: list[range]
    """The numbers of each micro-batch's rows."""
    ends_epoch: bool

    @property
    def size(self) -> int:
        return sum(map(len, self.micro_batches))


class StepSampler:
    """Gives any step's rows from its number alone, so a checkpoint needs no loader state.

    Each epoch takes the `samples` in an order that follows from `shuffle_key` and the epoch, or
    without a key in their own order.
    """

    def __init__(
        self,
        samples: Positions,
        shuffle_key: tuple[object, ...] | None,
        global_batch: int,
        micro_batch: int,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self.samples, self._shuffle_key = samples, shuffle_key
        self._epoch, self._rows = 1, self.build_rows(self._order(1))
        self.plan = StepPlan(len(self._rows), global_batch, micro_batch)
        self.steps = steps or (epochs or 0) * self.plan.steps_per_epoch

    def lengths(self, samples: Positions) -> Positions:
        return np.ones_like(samples)

    def build_rows(self, order: Positions) -> Rows:
        return WholeSamples(order, self.lengths(order))

    def _order(self, epoch: int) -> Positions:
        if self._shuffle_key is None:
            return self.samples
        return self.samples[permutation(len(self.samples), *self._shuffle_key, epoch)]

    def step(self, number: int) -> StepRows:
        plan, epoch = self.plan, self.plan.epoch_of(number)
        if self._epoch != epoch:
            self._epoch, self._rows = epoch, self.build_rows(self._order(epoch))
        micro_batches = plan.micro_batches(number)
        return StepRows(number, epoch, self._rows, micro_batches, plan.ends_epoch(number))

    def expected_spans(self, last: StepRows, first_row: int = 0) -> Iterator[Positions]:
        """Yield the spans that an epoch has to have used by the end of a step, for the ledger."""
        if last.ends_epoch and not first_row:  # From the samples, so that a faulty order shows.
            whole = WholeSamples(self.samples, self.lengths(self.samples))
            return first_spans(whole, len(whole))
        return first_spans(last.rows, last.micro_batches[-1].stop, first_row)
