"""`exact`: gradients added as integers, so that the sum does not depend on the ranks."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn

from everyrank.exact.buckets import Bucket
from everyrank.exact.gradients import GradientSum
from everyrank.exact.overlap import Overlap
from everyrank.parallel.strategy import Strategy
from everyrank.storage import Record
from everyrank.tasks.base import Loss


class Exact(Strategy):
    in_lockstep = False

    def distribute(self) -> None:
        self._add_up(self.model.parameters())
        has_something_to_overlap = self.ranks.data_size > 1 and len(self.gradient_sum.buckets) > 1
        self._overlap = Overlap(self.gradient_sum) if has_something_to_overlap else None

    def _add_up(self, parameters: Iterable[nn.Parameter], more: Sequence[Bucket] = ()) -> None:
        ranks, micro_batches = self.ranks, self.settings.micro_batches
        self.gradient_sum = GradientSum(
            parameters, ranks.data_group, micro_batches, waiting=ranks.waiting, more=more
        )
        if self.objective.task.may_have_no_signal:
            self.gradient_sum.tiny = False

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        loss: Loss = self.objective(batch)
        with self._overlap.backward(last) if self._overlap else nullcontext():
            (loss.total * weight).backward()
        return loss

    def state(self) -> Record:
        return super().state() | {"tiny_gradients": self.gradient_sum.tiny}

    def load_state(self, state: Record) -> None:
        super().load_state(state)
        self.gradient_sum.tiny = state.get("tiny_gradients", False)
