"""Which rows of an epoch make up each step and micro-batch, whatever the number of ranks."""

import math
from dataclasses import dataclass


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

    def own_slots(self, step: int, rank: int, ranks: int) -> range:
        """Return the places in a step of the micro-batches that one rank runs."""
        return range(rank, len(self.micro_batches(step)), ranks)

    def micro_batches(self, step: int) -> list[range]:
        first = (step - 1) % self.steps_per_epoch * self.global_batch
        rows = range(first, min(first + self.global_batch, self.rows_per_epoch))
        return cut(rows, self.micro_batch)
