"""Lets an optimizer update a shard exactly as it would update those entries of the whole weight.

CPU kernels take a tensor in vectors, and round its last few entries otherwise. So the optimizer
gets a window that starts at a multiple of 64 entries, and ends at one or where the weight does.
"""

from torch import Tensor, nn

from everyrank.exact.tensors import from_local_part, local_part
from everyrank.parallel.sharded_sum import unsharded_shape
from everyrank.parallel.tensors import box

_LANES = 64


class Window:
    def __init__(self, weight: nn.Parameter) -> None:
        self._weight, shape = weight, unsharded_shape(weight)
        first_row = box(weight)[0].start - box(weight, without="data")[0].start
        start, size = first_row * shape[1:].numel(), local_part(weight).numel()
        stop = min(start + size + -(start + size) % _LANES, shape.numel())
        before = start % _LANES
        self._inside = slice(before, before + size)
        self._length = max(1, before + stop - start)
        self.values = nn.Parameter(self.widened(weight.detach()))
        """What the optimizer updates. Where the shard needs no widening, it is the shard itself."""

    def widened(self, shard: Tensor) -> Tensor:
        flat = local_part(shard).reshape(-1)
        if len(flat) != self._length:
            wide = flat.new_zeros(self._length)
            wide[self._inside], flat = flat, wide
        return flat.view(*[1] * (self._weight.ndim - 1), -1)  # Decay goes by the dimensions.

    def narrowed(self, wide: Tensor) -> Tensor:
        part = wide.detach().view(-1)[self._inside].view(local_part(self._weight).shape)
        return from_local_part(part, self._weight)

    def open(self) -> None:
        gradient = self._weight.grad
        self.values.data = self.widened(self._weight.detach())
        self.values.grad = None if gradient is None else self.widened(gradient)

    def close(self) -> None:
        part = local_part(self._weight.detach())
        if part.numel() != self._length:
            part.copy_(self.values.view(-1)[self._inside].view(part.shape))
        self.values.grad = None
