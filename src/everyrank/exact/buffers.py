"""Keeps buffers such as BatchNorm's statistics independent of who ran which micro-batch."""

from collections.abc import Collection
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from everyrank.errors import TrainingError
from everyrank.exact.fixed_point import FixedPointSum
from everyrank.exact.peers import Group, Waiting
from everyrank.exact.tensors import as_real, assign

# Fewer than for gradients: a running variance can be large.
_FRACTION_BITS = 32


class BufferChanges:
    """Each micro-batch starts from the step's buffers; the average change is applied once.

    Those named in `caches` are left alone, and so is one that changes its shape or type.
    """

    def __init__(
        self,
        model: nn.Module,
        group: Group,
        waiting: Waiting = nullcontext,
        caches: Collection[str] = (),
    ) -> None:
        # Looked up anew each time, as a module may replace a buffer rather than write into it.
        places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
        }
        self._places = {name: place for name, place in places.items() if name not in caches}
        self._start = {name: getattr(*place).clone() for name, place in self._places.items()}
        like = [as_real(buffer) for buffer in self._start.values()]
        self._sum = FixedPointSum(like, _FRACTION_BITS, 1, group, waiting)

    def tracked(self) -> dict[str, Tensor]:
        """Return the buffers that are kept equal on all ranks, persistent or not."""
        found = {name: getattr(*place) for name, place in self._places.items()}
        return {
            name: found[name]
            for name, old in self._start.items()
            if found[name] is not None
            and (found[name].shape, found[name].dtype) == (old.shape, old.dtype)
        }

    @torch.no_grad()
    def collect(self, share: float) -> None:
        """Note what a micro-batch with this share of the step's rows changed, and undo it."""
        tracked = self.tracked()
        if share:
            self._sum.add(
                [
                    _change(as_real(old), as_real(tracked[name]), share)
                    if name in tracked
                    else None
                    for name, old in self._start.items()
                ]
            )
        for name, buffer in tracked.items():
            assign(buffer, self._start[name])

    @torch.no_grad()
    def apply(self, step: int) -> None:
        """Every rank has to call this, once its micro-batches of the step are done."""
        tracked = self.tracked()
        for (name, old), change in zip(
            self._start.items(), self._sum.take(torch.float64), strict=True
        ):
            if change is None or name not in tracked:
                continue
            if change.isnan().any():
                raise TrainingError(
                    f"step {step}: the change of the buffer {name} is not finite. Scale the "
                    "inputs, or lower the learning rate."
                )
            values = as_real(old)
            updated = values.double() + change
            values.copy_(updated if values.is_floating_point() else updated.round())
            assign(tracked[name], old)


def _change(old: Tensor, now: Tensor, share: float) -> Tensor:
    # Entries that stay as they are count as no change, even infinite ones in a mask.
    same = (now == old) | (now.isnan() & old.isnan())
    return ((now.double() - old.double()) * share).masked_fill(same, 0)
