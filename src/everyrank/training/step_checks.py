"""The checks that are made within a step, between its passes and its update."""

import time
from typing import Any

from everyrank.parallel.strategy import Strategy
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record
from everyrank.training.batches import Step
from everyrank.training.history import History
from everyrank.training.mean_loss import warn_of_a_mean
from everyrank.training.parity import Parity
from everyrank.training.repeatable import check_repeatable


class StepChecks:
    def __init__(
        self,
        strategy: Strategy,
        split: ShardDataset,
        precision: str,
        history: History,
        caches: set[str],
    ) -> None:
        self._strategy, self._split, self._history = strategy, split, history
        self._caches = caches
        self._parity = Parity(strategy, precision, history.parity)
        self.seconds = 0.0
        """The time that they took, which does not count as training."""

    def make(
        self, step: Step, own_batches: dict[int, Any], count: int, loss: float, norm: float
    ) -> None:
        """Every rank has to call this."""
        strategy, ranks = self._strategy, self._strategy.ranks
        started, waited = time.perf_counter(), ranks.waited_s
        trial = (strategy.objective.task, strategy.plain_objective, self._split, step)
        if strategy.settings.check_repeatable and not self._history.checks:
            found = ranks.on_leader(lambda: check_repeatable(*trial, self._caches))
            self._history.checks.append(found)
            ranks.on_leader(lambda: warn_of_a_mean(*trial))
        self._parity.check(step.number, own_batches, count, loss, norm)
        self.seconds += time.perf_counter() - started
        ranks.waited_s = waited

    def verdicts(self) -> list[Record]:
        return [*self._parity.verdicts(), *self._history.checks]
