"""Parameters whose gradients are added up together, as one flat tensor."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from everyrank.core.distributed import Group, Waiting
from everyrank.core.fixed_point import FixedPointSum
from everyrank.core.tensors import as_real, from_local, to_local

_FRACTION_BITS = 40
_BUCKETS, _SMALLEST = 4, 1 << 20


def _held(parameter: Tensor) -> Tensor:
    return as_real(to_local(parameter.detach()))


def in_buckets(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Share parameters out, the last ones first, since a backward pass reaches them first."""
    room = max(_SMALLEST, sum(_held(parameter).numel() for parameter in parameters) / _BUCKETS)
    buckets: list[list[nn.Parameter]] = []
    filled = room
    for parameter in reversed(parameters):
        if filled >= room:
            buckets.append([])
            filled = 0
        buckets[-1].append(parameter)
        filled += _held(parameter).numel()
    return buckets


class Bucket:
    """Each rank adds up its own gradients, and the ranks then add up their sums."""

    def __init__(
        self, parameters: list[nn.Parameter], micro_batches: int, group: Group, waiting: Waiting
    ) -> None:
        self.parameters, self._others = parameters, (micro_batches, group, waiting)
        self.sum = self.new_sum()
        self.used = [False] * len(parameters)
        """Which have had a gradient on this rank in this step."""

    def _sizes(self) -> list[int]:
        return [_held(parameter).numel() for parameter in self.parameters]

    def new_sum(self) -> FixedPointSum:
        device = self.parameters[0].device
        return FixedPointSum(self._sizes(), device, _FRACTION_BITS, *self._others)

    def _move_out(self, holders: Sequence[Tensor]) -> list[Tensor | None]:
        gradients: list[Tensor | None] = []
        for place, holder in enumerate(holders):
            gradient, holder.grad = holder.grad, None
            self.used[place] |= gradient is not None
            gradients.append(None if gradient is None else as_real(to_local(gradient).to_dense()))
        return gradients

    def terms(self) -> Iterator[Sequence[Tensor | None]]:
        """Take a pass's gradients away from the parameters, and yield what to add to the sum."""
        yield self._move_out(self.parameters)

    def deliver(self, totals: list[Tensor], used: Sequence[int]) -> None:
        """Give a gradient to each parameter that had one on any rank."""
        for parameter, total, is_used in zip(self.parameters, totals, used, strict=True):
            if is_used:
                values = total.view(_held(parameter).shape)
                values = torch.view_as_complex(values) if parameter.is_complex() else values
                if not parameter.is_contiguous():  # Fused optimizers pair entries by their places.
                    values = torch.empty_like(parameter).copy_(values)
                parameter.grad = from_local(values.to(parameter.dtype), parameter)
