"""Lays gathered weights out in memory as they were built, since kernels go by that too."""

import torch
from torch import Tensor, nn

from everyrank.exact.tensors import is_distributed

_ALIGNMENT = 64


class Layout:
    """FSDP resets the strides of dimensions of size 1, by which a convolution picks its kernel.

    It also aligns each weight. `from_pretrained` maps them from their file as they lie there, and
    a CPU's matrix-vector product then rounds otherwise. Such a weight needs a copy of its own.
    """

    def __init__(self, weight: nn.Parameter, device: torch.device) -> None:
        self._strides = weight.stride()
        self._offset = weight.data_ptr() % _ALIGNMENT if device.type == "cpu" else 0
        self._gathered: Tensor | None = None

    @staticmethod
    def may_matter(weight: nn.Parameter) -> bool:
        return not is_distributed(weight) and (
            1 in weight.shape or weight.data_ptr() % _ALIGNMENT > 0
        )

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
