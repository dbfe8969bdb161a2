"""`ddp`: torch's DistributedDataParallel."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from everyrank.core.tensors import from_local, to_local
from everyrank.strategies.base import Strategy
from everyrank.tasks.base import Loss
from everyrank.tasks.train_module import TrainModule


class _LocalShards(nn.Module):
    """Shows DDP the plain tensors that this rank holds of a tensor-parallel model."""

    def __init__(self, train_module: TrainModule) -> None:
        super().__init__()
        self.originals = {n: p for n, p in train_module.named_parameters() if p.requires_grad}
        # These share their memory with the originals, which the optimizer goes on updating.
        self.parts = nn.ParameterList(to_local(p.detach()) for p in self.originals.values())
        self._hidden = (train_module,)

    def forward(self, batch: Any) -> Loss:
        weights = {
            name: from_local(part, original)
            for (name, original), part in zip(self.originals.items(), self.parts, strict=True)
        }
        return torch.func.functional_call(self._hidden[0], weights, (batch,))

    def copy_gradients_back(self) -> None:
        for original, part in zip(self.originals.values(), self.parts, strict=True):
            original.grad, part.grad = from_local(part.grad, original), None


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
        split = self.ranks.tp_size > 1
        self._ddp = DistributedDataParallel(
            _LocalShards(self.train_module) if split else self.train_module,
            process_group=self.ranks.dp_group,
            find_unused_parameters=self.has_unused_parameters,
            **_leave_buffers_alone(),
        )

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        with nullcontext() if last else self._ddp.no_sync():
            loss: Loss = self._ddp(batch)
            # DDP averages over ranks, and the weight already divides by the whole step's count.
            (loss.total * (weight * self.ranks.dp_size)).backward()
        _separate_gradients(self._ddp.module)
        return loss

    def finish_gradients(self) -> None:
        if isinstance(self._ddp.module, _LocalShards):
            self._ddp.module.copy_gradients_back()
