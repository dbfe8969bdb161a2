"""Keeps buffers such as BatchNorm's statistics independent of who ran which micro-batch."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from everyrank.core.distributed import Counts, Group, Waiting
from everyrank.core.fixed_point import FixedPointSum
from everyrank.core.tensors import as_real, assign_all
from everyrank.utils.errors import TrainingError


def is_from_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that belong in a state dict, which leaves out caches."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def known_caches(model: nn.Module) -> set[str]:
    """Return the buffers that are known to hold no state. None of them is saved."""
    saved = saved_buffers(model)
    return {
        name
        for name, buffer in model.named_buffers()
        if name not in saved
        if buffer.layout != torch.strided
        or is_from_transformers(model.get_submodule(name.rpartition(".")[0]))
    }


# Fewer than for gradients: a running variance can be large.
_FRACTION_BITS = 32


class _OfOneType:
    """The values that some buffers had when the step began, laid end to end."""

    def __init__(self, buffers: dict[str, Tensor]) -> None:
        self.flat = torch.cat([buffer.detach().reshape(-1) for buffer in buffers.values()])
        parts = self.flat.split([buffer.numel() for buffer in buffers.values()])
        self.start = {n: p.view(b.shape) for (n, b), p in zip(buffers.items(), parts, strict=True)}
        self._wide = as_real(self.flat).flatten().to(torch.float64, copy=True)
        self._is_finite = bool(self._wide.isfinite().all())

    def change(self, tracked: dict[str, Tensor], share: float) -> Tensor:
        parts = [tracked.get(name, old).reshape(-1) for name, old in self.start.items()]
        now, old = as_real(torch.cat(parts)).flatten(), self._wide
        change = ((now.double() if now.dtype == torch.bool else now) - old).mul_(share)
        if self._is_finite:
            return change
        # Entries that stay as they are count as no change, even infinite ones in a mask.
        return change.masked_fill((now == old) | (now.isnan() & old.isnan()), 0)

    def restore(self, tracked: dict[str, Tensor]) -> None:
        names = [name for name in self.start if name in tracked]
        assign_all([tracked[name] for name in names], [self.start[name] for name in names])

    def move_by(self, change: Tensor) -> None:
        values, updated = as_real(self.flat).flatten(), self._wide + change
        values.copy_(updated if values.is_floating_point() else updated.round())
        self._wide.copy_(values)

    def spoilt_by(self, change: Tensor) -> list[str]:
        parts = change.split([as_real(old).numel() for old in self.start.values()])
        return [name for name, part in zip(self.start, parts, strict=True) if part.isnan().any()]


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
        by_type: dict[torch.dtype, dict[str, Tensor]] = defaultdict(dict)
        for name, place in self._places.items():
            by_type[getattr(*place).dtype][name] = getattr(*place)
        self._types = [_OfOneType(buffers) for buffers in by_type.values()]
        self._start = {name: old for part in self._types for name, old in part.start.items()}
        sizes = [as_real(part.flat).numel() for part in self._types]
        device = self._types[0].flat.device if sizes else torch.device("cpu")
        self.sum = FixedPointSum(
            sizes, device, _FRACTION_BITS, 1, group if sizes else None, waiting
        )
        self.defer_overflow_check = False
        """As for `FixedPointSum.add`."""

    def tracked(self) -> dict[str, Tensor]:
        """Return the buffers that are kept equal on all ranks, persistent or not."""
        found = {name: getattr(*place) for name, place in self._places.items()}
        return {
            name: now
            for name, now in found.items()
            if now is not None
            and (now.shape, now.dtype) == (self._start[name].shape, self._start[name].dtype)
        }

    @torch.no_grad()
    def start_from_here(self) -> None:
        """Take in what has been written to the buffers since the last step."""
        tracked = self.tracked()
        self._types = [
            _OfOneType({name: tracked.get(name, old) for name, old in part.start.items()})
            for part in self._types
        ]

    @torch.no_grad()
    def collect(self, share: float) -> None:
        """Note what a micro-batch with this share of the step's rows changed, and undo it."""
        tracked = self.tracked()
        if share:
            changes = [part.change(tracked, share) for part in self._types]
            self.sum.add(changes, defer_overflow_check=self.defer_overflow_check)
        for part in self._types:
            part.restore(tracked)

    @torch.no_grad()
    def apply(self, step: int, tally: Counts | None = None) -> None:
        """Every rank has to call this, once its micro-batches of the step are done."""
        tracked = self.tracked()
        for part, change in zip(self._types, self.sum.take(torch.float64, tally), strict=True):
            if (tally is None or tally.any()) and (spoilt := part.spoilt_by(change)):
                raise TrainingError(
                    f"step {step}: the change of the buffer {spoilt[0]} is not finite. Scale the "
                    "inputs, or lower the learning rate."
                )
            part.move_by(change)
            part.restore(tracked)
