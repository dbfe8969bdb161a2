"""The checks that run within a step, between its backward passes and its update."""

import time
from typing import Any

from everyrank.core.sampler import StepRows
from everyrank.data.mixtures import Split
from everyrank.strategies.base import Strategy
from everyrank.train.checks.parity import Parity
from everyrank.train.checks.repeatable import check_repeatable
from everyrank.train.history import History
from everyrank.utils.storage import Record


class StepChecks:
    def __init__(
        self,
        strategy: Strategy,
        split: Split,
        precision: str,
        history: History,
        caches: set[str],
    ) -> None:
        self._strategy, self._split, self._history = strategy, split, history
        self._caches = caches
        self._parity = Parity(strategy, precision, history.parity)
        self.seconds = 0.0
        """The time that they took, which does not count as training."""

    def run(
        self, step: StepRows, local_batches: dict[int, Any], count: float, loss: float, norm: float
    ) -> None:
        """Every rank has to call this."""
        strategy, ranks = self._strategy, self._strategy.ranks
        started, waited = time.perf_counter(), ranks.waited_s
        trial = (strategy.train_module.task, strategy.plain_module, self._split, step)
        if strategy.settings.check_repeatable and not self._history.checks:
            found = ranks.on_rank_zero(lambda: check_repeatable(*trial, self._caches))
            self._history.checks.append(found)
        self._parity.check(step.number, local_batches, count, loss, norm)
        self.seconds += time.perf_counter() - started
        ranks.waited_s = waited

    def check_results(self) -> list[Record]:
        return [*self._parity.check_results(), *self._history.checks]
