"""Gives a rank its micro-batches of each step: read, completed by the model if need be, counted."""

import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

from everyrank.core.balance import Balancer
from everyrank.core.prefetch import MicroBatch, Prefetcher
from everyrank.core.sampler import StepRows
from everyrank.strategies.base import Strategy
from everyrank.tasks.specialized import generates
from everyrank.train.batches import BatchSampler, to_device


class MicroBatchLoader:
    def __init__(
        self, strategy: Strategy, sampler: BatchSampler, balancer: Balancer, first_step: int
    ) -> None:
        self._local = balancer.indices
        self._strategy, self._sampler, self._ranks = strategy, sampler, strategy.ranks
        self._generates = generates(sampler.task)
        # `roll_out` goes on drawing from the generators where `make_batch` has left them.
        self._workers = 0 if self._generates else strategy.settings.workers
        self._prefetcher = Prefetcher(
            sampler,
            sampler.read,
            self._to_read,
            first_step,
            self._workers,
            workers_ignore_signals=True,
        )
        self._ahead: list[MicroBatch] | None = None

    def _to_read(self, step: int) -> range:
        """A rank without a micro-batch reads the first one, if it needs that as padding."""
        return self._local(step) or range(int(self._strategy.needs_equal_micro_batches))

    def _completed(self, step: int, read: Iterable[MicroBatch]) -> list[MicroBatch]:
        ranks, strategy, completed = self._ranks, self._strategy, []
        with strategy.eval_mode() if self._generates else nullcontext() as unsharded:
            for micro in read:
                ranks.watchdog.heartbeat()
                self._sampler.task.run_state.step, started = step, time.perf_counter()
                if unsharded is not None:
                    micro.batch = unsharded.roll_out(to_device(micro.batch, ranks.device), step)
                micro.count = strategy.train_module.count(micro.batch, micro.rows)
                micro.seconds += time.perf_counter() - started
                completed.append(micro)
        return completed

    def _fetch(self, step: int) -> list[MicroBatch]:
        return self._completed(step, self._prefetcher.fetch(step))

    def read_here(self, step: StepRows, index: int) -> MicroBatch:
        """Return any micro-batch of a step. Every rank has to call this."""
        return self._completed(step.number, map(self._sampler.read, [step], [index]))[0]

    def prefetch_after(self, step: StepRows) -> None:
        """Start the next step's copies to the device, while that is still busy with this one."""
        if self._workers and self._ahead is None and step.number < self._sampler.steps:
            self._ahead = self._fetch(step.number + 1)
            for micro in self._ahead:
                micro.on_device = to_device(micro.batch, self._ranks.device)

    def micro_batches(self, step: StepRows) -> list[MicroBatch]:
        """Return this rank's, and one of padding if the strategy needs equally many on each."""
        fetched = self._fetch(step.number) if self._ahead is None else self._ahead
        self._ahead, local = None, fetched[: len(self._local(step.number))]
        has_fewer = len(local) * self._ranks.dp_size < len(step.micro_batches)
        if self._strategy.needs_equal_micro_batches and has_fewer:
            local.append(replace(fetched[0], rows=0, spans=[], count=0, on_device=None))
        return local

    def close(self) -> None:
        self._prefetcher.close()
