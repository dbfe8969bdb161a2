"""Parameters whose gradients are all-reduced together, as one flat tensor of integers."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from everyrank.core.distributed import CommTimer, Group
from everyrank.core.fixed_point import FixedPointSum
from everyrank.core.tensors import as_real, from_local, to_local

_FRACTION_BITS = 40
_BUCKETS, _SMALLEST = 4, 1 << 20
_FLOAT32S_IN_A_FLOAT64 = 3

Term = Sequence[Tensor | None]
"""One micro-batch's gradient of each parameter in a bucket."""


def local_values(parameter: Tensor) -> Tensor:
    return as_real(to_local(parameter.detach()))


def holds_float64(parameter: Tensor) -> bool:
    return parameter.dtype in (torch.float64, torch.complex128)


def in_buckets(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Group parameters, the last ones first, since a backward pass reaches them first."""
    room = max(
        _SMALLEST, sum(local_values(parameter).numel() for parameter in parameters) / _BUCKETS
    )
    buckets: list[list[nn.Parameter]] = []
    filled = room
    for parameter in (p for p in reversed(parameters) if not holds_float64(p)):
        if filled >= room:
            buckets.append([])
            filled = 0
        buckets[-1].append(parameter)
        filled += local_values(parameter).numel()
    doubles = list(filter(holds_float64, parameters))
    return [*buckets, doubles] if doubles else buckets


class Bucket:
    """Each rank adds up its own gradients, and the ranks then all-reduce their sums."""

    sum_class = FixedPointSum

    def __init__(
        self, parameters: list[nn.Parameter], micro_batches: int, group: Group, waiting: CommTimer
    ) -> None:
        self.parameters, self.is_float64 = parameters, any(map(holds_float64, parameters))
        most_terms = micro_batches * (_FLOAT32S_IN_A_FLOAT64 if self.is_float64 else 1)
        self._sum_arguments = (most_terms, group, waiting)
        self.sum = self.new_sum()
        self.used = [False] * len(parameters)
        """Which have had a gradient on this rank in this step."""
        self.holders: Sequence[Tensor] = parameters
        """The tensors on which a backward pass leaves the gradients."""

    def _sizes(self) -> list[int]:
        return [local_values(parameter).numel() for parameter in self.parameters]

    def new_sum(self) -> FixedPointSum:
        device = self.parameters[0].device
        return self.sum_class(self._sizes(), device, _FRACTION_BITS, *self._sum_arguments)

    @staticmethod
    def gradients_of(holders: Sequence[Tensor]) -> list[Tensor | None]:
        return [None if h.grad is None else as_real(to_local(h.grad).to_dense()) for h in holders]

    def pop_gradients(self) -> list[Tensor | None]:
        gradients = self.gradients_of(self.holders)
        for place, holder in enumerate(self.holders):
            self.used[place] |= holder.grad is not None
            holder.grad = None
        return gradients

    def pop_terms(self) -> Iterator[Term]:
        """Take a micro-batch's gradients off the parameters, and yield what to add to the sum."""
        yield self.pop_gradients()

    def add_float64(self, term: Term) -> None:
        """A fixed-point sum keeps all of a float32's bits, so add a float64 as three of those."""
        for _ in range(_FLOAT32S_IN_A_FLOAT64):
            leading = [None if rest is None else rest.float() for rest in term]
            self.sum.add(leading, fine=True)
            term = [r if r is None else r - f for r, f in zip(term, leading, strict=True)]  # type: ignore[operator]

    def set_gradients(self, totals: list[Tensor], used: Sequence[int]) -> None:
        """Give a gradient to each parameter that had one on any rank."""
        for parameter, total, is_used in zip(self.parameters, totals, used, strict=True):
            if is_used:
                values = total.view(local_values(parameter).shape)
                values = torch.view_as_complex(values) if parameter.is_complex() else values
                if not parameter.is_contiguous():  # Fused optimizers pair entries by their places.
                    values = torch.empty_like(parameter).copy_(values)
                parameter.grad = from_local(values.to(parameter.dtype), parameter)
