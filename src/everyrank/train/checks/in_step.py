"""The checks that run within a step, between its backward passes and its update."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from everyrank.core.prefetch import MicroBatch
from everyrank.core.sampler import StepRows
from everyrank.strategies.base import Strategy
from everyrank.train.batches import BatchSampler
from everyrank.train.checks.cross import CrossCheck
from everyrank.train.checks.parity import Parity
from everyrank.train.checks.repeatable import check_repeatable
from everyrank.train.history import History
from everyrank.utils.storage import Record


class StepChecks:
    def __init__(
        self,
        strategy: Strategy,
        sampler: BatchSampler,
        precision: str,
        history: History,
        caches: set[str],
    ) -> None:
        self._strategy, self._split, self._history = strategy, sampler.split, history
        self._caches = caches
        self._parity = Parity(strategy, precision, history.parity)
        self.cross = CrossCheck(strategy, history, sampler)
        self.seconds = 0.0
        """The time that they took, which does not count as training."""

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started, waited = time.perf_counter(), self._strategy.ranks.waited_s
        yield
        self.seconds += time.perf_counter() - started
        self._strategy.ranks.waited_s = waited

    def cross_check(
        self, step: int, local: list[MicroBatch], compute: Callable[[int], int]
    ) -> None:
        if self.cross.is_due(step):
            with self._timed():
                self.cross.run(step, next(iter(local), None), compute)

    def run(
        self, step: StepRows, local_batches: dict[int, Any], count: float, loss: float, norm: float
    ) -> None:
        """Every rank has to call this."""
        strategy, ranks = self._strategy, self._strategy.ranks
        trial = (strategy.train_module.task, strategy.plain_module, self._split, step)
        with self._timed():
            if strategy.settings.check_repeatable and not self._history.checks:
                found = ranks.on_rank_zero(lambda: check_repeatable(*trial, self._caches))
                self._history.checks.append(found)
            self._parity.check(step.number, local_batches, count, loss, norm)

    def check_results(self) -> list[Record]:
        return [*self._parity.check_results(), *self._history.checks, *self.cross.check_results()]
