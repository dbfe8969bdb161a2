"""Which rows of an epoch make up each step and micro-batch, whatever the number of ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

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

    @property
    def rows_so_far(self) -> int:
        """Of the epoch, with this step's."""
        return self.micro_batches[-1].stop


class Epochs(Protocol):
    def rows(self, epoch: int) -> Rows:
        """Every epoch has the same number of them."""

    def spans(self, epoch: int, first: int, stop: int, checked: int) -> Iterator[Positions]:
        """Yield what the ledger is to expect of an epoch's rows from `first` to `stop`.

        It has already compared the `checked` rows from `first` on, which are left out.
        """


class SampleEpochs:
    """Passes over some samples, each in an order that follows from `shuffle_key` and the epoch.

    Without a key, they come in their own order.
    """

    def __init__(
        self, find_samples: Callable[[], Positions], shuffle_key: tuple[object, ...] | None
    ) -> None:
        self._find_samples, self._shuffle_key = find_samples, shuffle_key
        self._epoch = 0
        self._rows: Rows | None = None

    @cached_property
    def samples(self) -> Positions:
        return self._find_samples()

    def lengths(self, samples: Positions) -> Positions:
        return np.ones_like(samples)

    def order(self, epoch: int) -> Positions:
        if self._shuffle_key is None:
            return self.samples
        return self.samples[permutation(len(self.samples), *self._shuffle_key, epoch)]

    def build_rows(self, epoch: int) -> Rows:
        order = self.order(epoch)
        return WholeSamples(order, self.lengths(order))

    def rows(self, epoch: int) -> Rows:
        if self._rows is None or self._epoch != epoch:
            self._epoch, self._rows = epoch, self.build_rows(epoch)
        return self._rows

    def spans(self, epoch: int, first: int, stop: int, checked: int) -> Iterator[Positions]:
        rows = self.rows(epoch)
        if first or stop < len(rows):
            yield from first_spans(rows, stop, first + checked)
            return
        # A whole epoch is compared with the samples themselves, so that a faulty order shows.
        whole = WholeSamples(self.samples, self.lengths(self.samples))
        yield from first_spans(whole, len(whole))
        # A span whose start and stop have changed places takes that span back.
        yield from (spans[[0, 2, 1]] for spans in first_spans(rows, checked))


class StepSampler:
    """Gives any step's rows from its number alone, so a checkpoint needs no loader state."""

    def __init__(
        self,
        source: Epochs,
        global_batch: int,
        micro_batch: int,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self.source = source
        self.plan = StepPlan(len(source.rows(1)), global_batch, micro_batch)
        self.steps = steps or (epochs or 0) * self.plan.steps_per_epoch

    def step(self, number: int) -> StepRows:
        plan, epoch = self.plan, self.plan.epoch_of(number)
        rows, micro_batches = self.source.rows(epoch), plan.micro_batches(number)
        return StepRows(number, epoch, rows, micro_batches, plan.ends_epoch(number))
