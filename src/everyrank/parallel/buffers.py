"""Keeps buffers such as BatchNorm's statistics independent of who ran which micro-batch."""

import torch
from torch import nn

from everyrank.errors import TrainingError
from everyrank.parallel.fixed_point import FixedPointSum
from everyrank.parallel.ranks import Ranks
from everyrank.parallel.tensors import saved_buffers

# Fewer than for gradients: a running variance can be large.
_FRACTION_BITS = 32


class BufferChanges:
    """Each micro-batch starts from the step's buffers; the average change is applied once."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        # Looked up anew each time, as a module may replace a buffer rather than write into it.
        self._places = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in saved_buffers(model)
        }
        self._start = [buffer.clone() for buffer in self._buffers()]
        self._sum = FixedPointSum(self._start, _FRACTION_BITS, most_terms=1)

    def _buffers(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._places.values()]

    @torch.no_grad()
    def collect(self, share: float) -> None:
        """Note what a micro-batch with this share of the step's rows changed, and undo it."""
        pairs = list(zip(self._buffers(), self._start, strict=True))
        if share:
            # Entries that stay as they are count as no change, even infinite ones in a mask.
            self._sum.add(
                [((now.double() - old.double()) * share).where(now != old, 0) for now, old in pairs]
            )
        for now, old in pairs:
            now.copy_(old)

    @torch.no_grad()
    def apply(self, step: int) -> None:
        changes = self._sum.take(self._ranks, torch.float64)
        for name, now, old, change in zip(
            self._places, self._buffers(), self._start, changes, strict=True
        ):
            assert change is not None
            if change.isnan().any():
                raise TrainingError(
                    f"step {step}: the change of the buffer {name} is not finite, or over "
                    f"{self._sum.largest_term:.0e}. Scale the inputs, or lower the learning rate."
                )
            updated = old.double() + change
            now.copy_(old.copy_(updated if old.is_floating_point() else updated.round()))
