"""`exact`: gradients added as integers, so that the sum does not depend on the ranks."""

from typing import Any

from everyrank.exact.gradients import GradientSum
from everyrank.parallel.strategy import Strategy
from everyrank.storage import Record
from everyrank.tasks.base import Loss


class Exact(Strategy):
    in_lockstep = False

    def distribute(self) -> None:
        ranks = self.ranks
        self._sum = GradientSum(
            self.model.parameters(),
            ranks.data_group,
            self.settings.micro_batches,
            tensor_group=ranks.tensor_group,
            waiting=ranks.waiting,
        )
        if self.objective.task.may_have_no_signal:
            self._sum.tiny = False

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        loss: Loss = self.objective(batch)
        (loss.total * weight).backward()
        self._sum.collect()
        return loss

    def finish_gradients(self) -> None:
        self._sum.finish()

    def state(self) -> Record:
        return {"tiny_gradients": self._sum.tiny}

    def load_state(self, state: Record) -> None:
        self._sum.tiny = state.get("tiny_gradients", False)
