"""Adds up a step's gradients, with the same bits however its micro-batches are shared out."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from everyrank.exact.fixed_point import FixedPointSum
from everyrank.exact.peers import Group, Waiting, add_up
from everyrank.exact.tensors import as_real, from_local_part, local_part

_FRACTION_BITS = 40
# Below this, even the largest entry of a gradient would keep fewer than 14 bits.
_TINY = 2.0**-26


class GradientSum:
    """Call `collect` after each micro-batch's backward pass, and `finish` before the update.

    `micro_batches` is the most that a step has on all ranks together. `group` holds the
    data-parallel ranks, and `tensor_group` those that split this rank's layers with it.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        group: Group,
        micro_batches: int,
        *,
        tensor_group: Group = None,
        waiting: Waiting = nullcontext,
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._groups, self._waiting = (group, tensor_group), waiting
        self._parts = [as_real(local_part(parameter.detach())) for parameter in self._parameters]
        self._sizes = (_FRACTION_BITS, micro_batches, group, waiting)
        self._sum = FixedPointSum(self._parts, *self._sizes)
        self.tiny: bool | None = None
        """Whether this run's gradients need finer rounding than 2^-40. Save it with a checkpoint.

        The first step with a gradient decides. Deciding anew at each step would change the bits of
        runs whose gradients become tiny only as they converge, where rounding does no harm.
        """
        self._largest = 0.0
        self._if_tiny: FixedPointSum | None = None

    @torch.no_grad()
    def collect(self) -> None:
        """Move each parameter's `grad` into the sum."""
        terms = [
            None if p.grad is None else as_real(local_part(p.grad).to_dense())
            for p in self._parameters
        ]
        largest = self._sum.add(terms, fine=bool(self.tiny))
        self._largest = max(self._largest, largest)
        if self.tiny is None and 0 < largest < _TINY:
            self._finer_sum().add(terms, fine=True)
        for parameter in self._parameters:
            parameter.grad = None

    def finish(self) -> None:
        """Leave the whole step's gradient in each parameter's `grad`. Every rank calls this."""
        totals = self._sum.take(torch.float32)
        if self.tiny is None:
            self.tiny = self._decide()
            if self.tiny:
                finer = self._finer_sum().take(torch.float32)
                totals = [
                    old if new is None else new for old, new in zip(totals, finer, strict=True)
                ]
            self._if_tiny = None
        for parameter, total in zip(self._parameters, totals, strict=True):
            if total is not None:
                parameter.grad = _as_gradient(total, parameter)

    def _finer_sum(self) -> FixedPointSum:
        self._if_tiny = self._if_tiny or FixedPointSum(self._parts, *self._sizes)
        return self._if_tiny

    def _decide(self) -> bool | None:
        seen = torch.tensor([self._largest >= _TINY, self._largest > 0], dtype=torch.int64)
        for group in self._groups:
            add_up(seen, group, self._waiting)
        ordinary, any_at_all = seen.tolist()
        return not ordinary if any_at_all else None


def _as_gradient(total: Tensor, parameter: nn.Parameter) -> Tensor:
    values = torch.view_as_complex(total) if parameter.is_complex() else total
    return from_local_part(values.to(parameter.dtype), parameter)
