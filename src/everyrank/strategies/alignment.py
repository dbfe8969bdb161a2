"""Gives sharded weights the memory layout of unsharded ones, since CPU kernels round by it."""

import torch
from torch import Tensor, nn

from everyrank.core.tensors import from_local, is_dtensor, to_local
from everyrank.strategies.dtensor import box, unsharded_shape

_LANES = 64


class PaddedShard:
    """Lets an optimizer update a shard exactly as it would update those entries of the whole.

    CPU kernels take a tensor in vectors, and round its last few entries differently. So the
    optimizer gets a tensor that starts at a multiple of 64 entries, and ends at one or where the
    weight does. With `without_tail` it always ends at one, so that it may be cut anywhere.
    """

    def __init__(self, weight: nn.Parameter, without_tail: bool) -> None:
        self._weight, shape = weight, unsharded_shape(weight)
        first_row = box(weight)[0].start - box(weight, without="data")[0].start
        start, size = first_row * shape[1:].numel(), to_local(weight).numel()
        stop = start + size + -(start + size) % _LANES
        stop = stop if without_tail else min(stop, shape.numel())
        before = start % _LANES
        self._inside = slice(before, before + size)
        self._length = max(1, before + stop - start)
        self.values = nn.Parameter(self.padded(weight.detach()))
        """What the optimizer updates. Where the shard needs no widening, it is the shard itself."""

    def padded(self, shard: Tensor) -> Tensor:
        flat = to_local(shard).reshape(-1)
        if len(flat) != self._length:
            wide = flat.new_zeros(self._length)
            wide[self._inside], flat = flat, wide
        return flat.view(*[1] * (self._weight.ndim - 1), -1)  # Decay goes by the dimensions.

    def unpadded(self, wide: Tensor) -> Tensor:
        part = wide.detach().view(-1)[self._inside].view(to_local(self._weight).shape)
        return from_local(part, self._weight)

    def open(self) -> None:
        gradient = self._weight.grad
        self.values.data = self.padded(self._weight.detach())
        self.values.grad = None if gradient is None else self.padded(gradient)

    def close(self) -> None:
        part = to_local(self._weight.detach())
        if part.numel() != self._length:
            part.copy_(self.values.view(-1)[self._inside].view(part.shape))
        self.values.grad = None


_ALIGNMENT = 64


class Layout:
    """FSDP resets the strides of dimensions of size 1, by which a convolution picks its kernel.

    It also aligns each weight. `from_pretrained` maps them from their file as they lie there, and
    a CPU's matrix-vector product then rounds differently. Such a weight needs a copy of its own.
    """

    def __init__(self, weight: nn.Parameter, device: torch.device) -> None:
        self._strides = weight.stride()
        self._offset = weight.data_ptr() % _ALIGNMENT if device.type == "cpu" else 0
        self._gathered: Tensor | None = None

    @staticmethod
    def may_matter(weight: nn.Parameter) -> bool:
        return not is_dtensor(weight) and (1 in weight.shape or weight.data_ptr() % _ALIGNMENT > 0)

    def restore(self, weight: nn.Parameter) -> None:
        """Call this after each gathering for a forward pass."""
        if self._gathered is None:
            self._gathered = memory = weight.data
            if self._offset:
                room = torch.empty(self._offset + weight.nbytes, dtype=torch.uint8).numpy().data
                memory = torch.frombuffer(room, dtype=weight.dtype, offset=self._offset)
            weight.data = memory.as_strided(weight.shape, self._strides)
        if self._offset:
            weight.data.copy_(self._gathered)
