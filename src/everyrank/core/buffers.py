"""Keeps buffers such as BatchNorm's statistics independent of who ran which micro-batch."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from types import MappingProxyType

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.nn.modules.batchnorm import _NormBase

from everyrank.core.distributed import CommTimer, Counts, Group, all_reduce
from everyrank.core.fixed_point import FixedPointSum
from everyrank.core.tensors import as_real, assign_all
from everyrank.core.transformers_state import is_from_transformers
from everyrank.utils.errors import Diverged, TrainingError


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
_EXTREMES = {"max": (torch.maximum, ReduceOp.MAX), "min": (torch.minimum, ReduceOp.MIN)}
_REDUCTIONS = ("mean", "sum", *_EXTREMES)
_STEPS_WATCHED = 2


def _is_running_statistic(module: nn.Module, name: str) -> bool:
    """Those of BatchNorm and of both forms of spectral norm, for which the mean is right."""
    is_parametrization = type(module).__module__.startswith("torch.nn.utils.")
    is_spectral = name.endswith(("_u", "_v")) and hasattr(module, f"{name[:-2]}_orig")
    return isinstance(module, _NormBase) or is_parametrization or is_spectral


def reductions_of(model: nn.Module, declared: Mapping[str, str]) -> dict[str, str]:
    """Return the reduction of each buffer that a pattern matches, or that torch has made."""
    found = {
        f"{prefix}.{name}".lstrip("."): "mean"
        for prefix, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if _is_running_statistic(module, name)
    }
    names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    for pattern, reduction in reversed(list(declared.items())):
        matching = [name for name in names if fnmatchcase(name, pattern)]
        if reduction not in _REDUCTIONS or not matching:
            raise TrainingError(
                f"buffer_reductions: cannot apply '{reduction}' to '{pattern}'. Choose from "
                f"{', '.join(_REDUCTIONS)}, and from the buffers {', '.join(names[:20])}."
            )
        found |= dict.fromkeys(matching, reduction)
    return found


class _FlatBuffers:
    """The values that some buffers of one dtype had when the step began, laid end to end."""

    def __init__(self, buffers: dict[str, Tensor], reduction: str) -> None:
        self.reduction = reduction
        self.flat = torch.cat([buffer.detach().reshape(-1) for buffer in buffers.values()])
        parts = self.flat.split([buffer.numel() for buffer in buffers.values()])
        self.start = {n: p.view(b.shape) for (n, b), p in zip(buffers.items(), parts, strict=True)}
        self._wide = as_real(self.flat).flatten().to(torch.float64, copy=True)
        self._is_finite = bool(self._wide.isfinite().all())
        # A float64 cannot hold these, so their changes are taken and applied as integers.
        self._is_large = self.flat.dtype == torch.int64 and bool((self._wide.abs() >= 2**53).any())

    def now(self, tracked: dict[str, Tensor]) -> Tensor:
        return torch.cat([tracked.get(name, old).reshape(-1) for name, old in self.start.items()])

    def change(self, tracked: dict[str, Tensor], weight: float) -> Tensor:
        now, old = as_real(self.now(tracked)).flatten(), self._wide
        if self._is_large:
            return (now - self.flat).double().mul_(weight)
        change = ((now.double() if now.dtype == torch.bool else now) - old).mul_(weight)
        if self._is_finite:
            return change
        # Entries that stay as they are count as no change, even infinite ones in a mask.
        return change.masked_fill((now == old) | (now.isnan() & old.isnan()), 0)

    def restore(self, tracked: dict[str, Tensor]) -> None:
        names = [name for name in self.start if name in tracked]
        assign_all([tracked[name] for name in names], [self.start[name] for name in names])

    def move_by(self, change: Tensor) -> None:
        values, updated = as_real(self.flat).flatten(), self._wide + change
        if self._is_large:
            values += change.round().long()
        else:
            values.copy_(updated if values.is_floating_point() else updated.round())
        self._wide.copy_(values)

    def names_where(self, entries: Tensor) -> list[str]:
        parts = entries.split([as_real(old).numel() for old in self.start.values()])
        return [name for name, part in zip(self.start, parts, strict=True) if part.any()]


class BufferChanges:
    """Each micro-batch starts from the step's buffers, and their changes are combined once.

    `reductions` has `mean`, `sum`, `max` or `min` for patterns of names. Any other buffer has to
    stay as it is. Those in `caches` are left alone, and so is one that changes its shape or dtype.
    """

    def __init__(
        self,
        model: nn.Module,
        group: Group,
        waiting: CommTimer = nullcontext,
        caches: Collection[str] = (),
        reductions: Mapping[str, str] = MappingProxyType({}),
        micro_batches: int = 1,
    ) -> None:
        self._group, self._waiting = group, waiting
        # Looked up anew each time, as a module may replace a buffer rather than write into it.
        places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
        }
        self._places = {name: place for name, place in places.items() if name not in caches}
        known = reductions_of(model, reductions)
        self._undeclared = self._places.keys() - known.keys()
        alike: dict[tuple[torch.dtype, str], dict[str, Tensor]] = defaultdict(dict)
        for name, place in self._places.items():
            alike[getattr(*place).dtype, known.get(name, "mean")][name] = getattr(*place)
        self._parts = [_FlatBuffers(buffers, key[1]) for key, buffers in alike.items()]
        self._start = {name: old for part in self._parts for name, old in part.start.items()}
        sizes = [as_real(part.flat).numel() for part in self._added()]
        device = self._parts[0].flat.device if self._parts else torch.device("cpu")
        self.sum = FixedPointSum(
            sizes, device, _FRACTION_BITS, micro_batches, group if sizes else None, waiting
        )
        self._extremes: dict[int, Tensor] = {}
        self.defer_overflow_check = False
        """As for `FixedPointSum.add`."""
        self._has_changed: dict[int, Tensor] = {}
        self._steps_watched = 0

    def _added(self) -> list[_FlatBuffers]:
        return [part for part in self._parts if part.reduction not in _EXTREMES]

    def tracked(self) -> dict[str, Tensor]:
        """Return the buffers that are kept equal on all ranks, persistent or not."""
        found = {name: getattr(*place) for name, place in self._places.items()}
        return {
            name: now
            for name, now in found.items()
            if now is not None
            and (now.shape, now.dtype) == (self._start[name].shape, self._start[name].dtype)
        }

    def at_step_start(self) -> dict[str, Tensor]:
        """Return the same buffers without what a pass under way has written."""
        start = {name: old for part in self._parts for name, old in part.start.items()}
        return {name: start[name] for name in self.tracked()}

    @torch.no_grad()
    def snapshot(self) -> None:
        """Take in what has been written to the buffers since the last step."""
        tracked = self.tracked()
        self._parts = [
            _FlatBuffers({n: tracked.get(n, old) for n, old in part.start.items()}, part.reduction)
            for part in self._parts
        ]

    @torch.no_grad()
    def collect(self, share: float) -> None:
        """Note what a micro-batch with this share of the step's rows changed, and undo it."""
        tracked = self.tracked()
        if share:
            changes = [
                part.change(tracked, share if part.reduction == "mean" else 1.0)
                for part in self._added()
            ]
            self.sum.add(changes, defer_overflow_check=self.defer_overflow_check)
        for number, part in enumerate(self._parts):
            if share and part.reduction in _EXTREMES:
                so_far = self._extremes.get(number, part.flat)
                self._extremes[number] = _EXTREMES[part.reduction][0](so_far, part.now(tracked))
            part.restore(tracked)

    def undo_changes(self) -> None:
        """Undo what a forward pass outside training has written, which differs among the ranks."""
        self.collect(0)

    @torch.no_grad()
    def apply(self, step: int, counts: Counts | None = None) -> None:
        """Every rank has to call this, once its micro-batches of the step are done."""
        changes = self.sum.take(torch.float64, counts)
        for number, (part, change) in enumerate(zip(self._added(), changes, strict=True)):
            if (counts is None or counts.any()) and (spoilt := part.names_where(change.isnan())):
                raise Diverged(
                    f"step {step}: the change of the buffer {spoilt[0]} is not finite. Scale the "
                    "inputs, or lower the learning rate."
                )
            if not self._undeclared.isdisjoint(part.start):
                self._has_changed[number] = (change != 0) | self._has_changed.get(number, False)
            part.move_by(change)
        self._steps_watched += 1
        # Looking waits for a GPU, so there it is done in the first steps and after each epoch.
        if self._steps_watched <= _STEPS_WATCHED or all(change.is_cpu for change in changes):
            self.refuse_undeclared()
        tracked = self.tracked()
        for number, part in enumerate(self._parts):
            if part.reduction in _EXTREMES:
                extreme, op = self._extremes.pop(number, part.flat), _EXTREMES[part.reduction][1]
                part.flat.copy_(all_reduce(extreme, self._group, self._waiting, op))
            part.restore(tracked)

    def refuse_undeclared(self) -> None:
        """The mean of the changes suits a running average, and would spoil a counter."""
        changed, self._has_changed = self._has_changed, {}
        names = [
            name
            for number, entries in changed.items()
            if entries.any()
            for name in self._added()[number].names_where(entries)
            if name in self._undeclared
        ]
        if names:
            raise TrainingError(
                f"the buffers {', '.join(names[:5])} change in the forward pass, and nothing says "
                "how to combine the micro-batches' changes. Add, for example, "
                f"buffer_reductions={{{names[0]!r}: 'mean'}} for a running average, or 'sum' for a "
                "counter. 'max' and 'min' are the other choices."
            )
