"""`ema`: a moving average of the trainable weights and of the buffers that hold floats."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from everyrank.core.buffers import saved_buffers
from everyrank.core.tensors import assign, from_local, to_local
from everyrank.strategies.base import Named, Strategy, Tensors
from everyrank.strategies.tensor_files import StoredTensors


class WeightEma:
    """Each rank averages the part that it holds. The first step's weights are the first average."""

    def __init__(self, strategy: Strategy, decay: float) -> None:
        self._strategy, self._decay = strategy, decay
        self._start_here()

    def _live(self) -> Tensors:
        buffers = saved_buffers(self._strategy.model).items()
        return self._strategy.trainable | {n: b for n, b in buffers if b.is_floating_point()}

    def _parts(self) -> Tensors:
        return {name: to_local(tensor.detach()) for name, tensor in self._live().items()}

    def _start_here(self) -> None:
        self._average = {
            name: part.to(torch.promote_types(part.dtype, torch.float32), copy=True).contiguous()
            for name, part in self._parts().items()
        }

    def update(self, step: int) -> None:
        if step == 1:
            return self._start_here()
        parts, averages = self._parts(), list(self._average.values())
        # Three operations that round alike wherever a tensor is cut, which `lerp` need not.
        changes = torch._foreach_sub(list(parts.values()), averages)
        torch._foreach_mul_(changes, 1 - self._decay)
        for name, change in zip(parts, changes, strict=True):
            if name not in self._strategy.trainable:  # A mask's infinite entries stay as they are.
                change.nan_to_num_(nan=0.0)
        torch._foreach_add_(averages, changes)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        parts = self._parts()
        trained = {name: part.clone() for name, part in parts.items()}
        for name, part in parts.items():
            assign(part, self._average[name])
        try:
            yield
        finally:  # A rank that outlives another saves the weights.
            for name, part in self._parts().items():
                assign(part, trained[name])

    def state(self) -> Named:
        return ((n, from_local(self._average[n], live)) for n, live in self._live().items())

    def load(self, stored: StoredTensors) -> None:
        """What the checkpoint has no average of starts from the weights."""
        for name, live in self._live().items():
            if name in stored:
                self._average[name] = to_local(stored.cut_like(name, live))
