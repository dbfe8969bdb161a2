"""`exact`: gradients added as integers, so that the sum does not depend on the ranks."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn

from everyrank.core.buckets import Bucket
from everyrank.core.gradients import GradientSum
from everyrank.core.overlap import Overlap
from everyrank.strategies.base import Strategy
from everyrank.tasks.base import Loss
from everyrank.tasks.specialized import may_have_no_signal
from everyrank.utils.storage import Record


class Exact(Strategy):
    needs_equal_micro_batches = False

    def distribute(self) -> None:
        self._add_up(self.model.parameters())
        has_something_to_overlap = self.ranks.dp_size > 1 and len(self.gradient_sum.buckets) > 1
        self._overlap = Overlap(self.gradient_sum) if has_something_to_overlap else None

    def _add_up(self, parameters: Iterable[nn.Parameter], more: Sequence[Bucket] = ()) -> None:
        ranks, micro_batches = self.ranks, self.settings.micro_batches
        self.gradient_sum = GradientSum(
            parameters, ranks.dp_group, micro_batches, waiting=ranks.waiting, more=more
        )
        if may_have_no_signal(self.train_module.task):
            self.gradient_sum.tiny = False

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        loss: Loss = self.train_module(batch)
        with self._overlap.backward(last) if self._overlap else nullcontext():
            (loss.total * weight).backward()
        return loss

    def state(self) -> Record:
        return super().state() | {"tiny_gradients": self.gradient_sum.tiny}

    def load_state(self, state: Record) -> None:
        super().load_state(state)
        self.gradient_sum.tiny = state.get("tiny_gradients", False)
