"""`exact`: gradients added as integers, so that the sum does not depend on the ranks."""

from typing import Any

import torch

from everyrank.parallel.fixed_point import FixedPointSum
from everyrank.parallel.strategy import Strategy
from everyrank.parallel.tensors import from_local_part, local_part
from everyrank.tasks.base import Loss

_FRACTION_BITS = 40


class Exact(Strategy):
    in_lockstep = False

    def distribute(self) -> None:
        parts = [local_part(p.detach()) for p in self.model.parameters() if p.requires_grad]
        self._sum = FixedPointSum(parts, _FRACTION_BITS, self.settings.micro_batches)

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        loss: Loss = self.objective(batch)
        (loss.total * weight).backward()
        with torch.no_grad():
            gradients = [parameter.grad for parameter in self.trainable.values()]
            self._sum.add([g if g is None else local_part(g).to_dense() for g in gradients])
        for parameter in self.trainable.values():
            parameter.grad = None
        return loss

    def finish_gradients(self) -> None:
        sums = self._sum.take(self.ranks, torch.float32)
        for parameter, total in zip(self.trainable.values(), sums, strict=True):
            if total is not None:
                parameter.grad = from_local_part(total.to(parameter.dtype), parameter)
