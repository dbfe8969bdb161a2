"""`ddp`: torch's DistributedDataParallel."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from everyrank.exact.tensors import from_local_part, local_part
from everyrank.parallel.strategy import Strategy
from everyrank.tasks.base import Loss
from everyrank.tasks.objective import Objective


class _LocalParts(nn.Module):
    """Shows DDP the plain tensors that this rank holds of a tensor-parallel model."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.originals = {n: p for n, p in objective.named_parameters() if p.requires_grad}
        # These share their memory with the originals, which the optimizer goes on updating.
        self.parts = nn.ParameterList(local_part(p.detach()) for p in self.originals.values())
        self._hidden = (objective,)

    def forward(self, batch: Any) -> Loss:
        weights = {
            name: from_local_part(part, original)
            for (name, original), part in zip(self.originals.items(), self.parts, strict=True)
        }
        return torch.func.functional_call(self._hidden[0], weights, (batch,))

    def hand_back_gradients(self) -> None:
        for original, part in zip(self.originals.values(), self.parts, strict=True):
            original.grad, part.grad = from_local_part(part.grad, original), None


def _leave_buffers_alone() -> dict[str, Any]:
    """`BufferChanges` keeps them equal. Older versions of torch have another name for this."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def _separate_gradients(module: nn.Module) -> None:
    """Autograd may give two parameters views of one gradient, and each pass would count twice."""
    seen = set()
    for parameter in module.parameters():
        if parameter.grad is not None and not parameter.grad.is_sparse:
            if parameter.grad.data_ptr() in seen:
                parameter.grad = parameter.grad.clone()
            seen.add(parameter.grad.data_ptr())


class Ddp(Strategy):
    def distribute(self) -> None:
        split = self.ranks.tensor_size > 1
        self._ddp = DistributedDataParallel(
            _LocalParts(self.objective) if split else self.objective,
            process_group=self.ranks.data_group,
            find_unused_parameters=self.objective.task.has_unused_parameters,
            **_leave_buffers_alone(),
        )

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        with nullcontext() if last else self._ddp.no_sync():
            loss: Loss = self._ddp(batch)
            # DDP averages over ranks, and the weight already divides by the whole step's count.
            (loss.total * (weight * self.ranks.data_size)).backward()
        _separate_gradients(self._ddp.module)
        return loss

    def finish_gradients(self) -> None:
        if isinstance(self._ddp.module, _LocalParts):
            self._ddp.module.hand_back_gradients()
