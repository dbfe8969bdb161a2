"""Supplies a rank with its micro-batches of each step, ready for their passes."""

import signal
from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from everyrank.core.prefetch import feed
from everyrank.data.shards.codec import KEY
from everyrank.strategies.base import Strategy
from everyrank.tasks.specialized import generates
from everyrank.train.batches import BatchSampler, Step, prepare, to_device


@dataclass
class MicroBatch:
    slot: int
    """Its place in the step."""
    rows: int
    """0 for a filler, whose pass has no weight and leaves no trace."""
    used: list[tuple[int, int, int]]
    """The key, start and stop of each stretch of a sample that it holds."""
    batch: Any
    count: int = 0
    on_device: Any = None


def _outlast_signals(_: int) -> None:
    """A rank that is told to stop still needs its workers, to finish the step."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


class Prefetcher:
    def __init__(self, strategy: Strategy, sampler: BatchSampler, first_step: int) -> None:
        self._strategy, self._sampler, self._ranks = strategy, sampler, strategy.ranks
        self._task = strategy.train_module.task
        numbers = range(first_step, sampler.steps + 1)
        places = ((number, slot) for number in numbers for slot in self._slots(number))
        # `roll_out` goes on drawing from the generators where `prepare` has left them.
        self._workers = 0 if generates(self._task) else strategy.settings.workers
        self._feed: Generator[MicroBatch, None, None] = feed(
            self._read, places, self._workers, len(self._slots(1)), _outlast_signals
        )
        self._ahead: list[MicroBatch] | None = None

    def _own_slots(self, number: int) -> range:
        return self._sampler.plan.own_slots(number, self._ranks.dp_rank, self._ranks.dp_size)

    def _slots(self, number: int) -> range:
        """In lockstep, a rank without work borrows the first micro-batch, at zero weight."""
        return self._own_slots(number) or range(int(self._strategy.needs_equal_micro_batches))

    def _read(self, number: int, slot: int) -> MicroBatch:
        sampler = self._sampler
        rows, batch = prepare(self._task, sampler.split, sampler.step(number), slot)
        used = [(int(sample[KEY]), start, stop) for row in rows for sample, start, stop in row]
        return MicroBatch(slot, len(rows), used, batch)

    def _fetch(self, number: int) -> list[MicroBatch]:
        ranks, strategy, fetched = self._ranks, self._strategy, []
        with strategy.eval_mode() if generates(self._task) else nullcontext() as whole:
            for _ in self._slots(number):
                ranks.watchdog.heartbeat()
                micro = next(self._feed)
                if whole is not None:
                    micro.batch = whole.roll_out(to_device(micro.batch, ranks.device), number)
                micro.count = strategy.train_module.count(micro.batch, micro.rows)
                fetched.append(micro)
        return fetched

    def look_ahead(self, step: Step) -> None:
        """Start the copies for the step after this one, while the device is still busy."""
        if self._workers and self._ahead is None and step.number < self._sampler.steps:
            self._ahead = self._fetch(step.number + 1)
            for micro in self._ahead:
                micro.on_device = to_device(micro.batch, self._ranks.device)

    def passes(self, step: Step) -> list[MicroBatch]:
        """Return this rank's micro-batches, and a filler where ranks have to keep in step."""
        fetched = self._fetch(step.number) if self._ahead is None else self._ahead
        self._ahead, own = None, len(self._own_slots(step.number))
        passes = fetched[:own]
        if self._strategy.needs_equal_micro_batches and own * self._ranks.dp_size < len(
            step.micro_batches
        ):
            passes.append(replace(fetched[0], rows=0, used=[], count=0, on_device=None))
        return passes

    def close(self) -> None:
        self._feed.close()
