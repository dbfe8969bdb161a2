"""Sums of tensors that come out the same in any order, because they are sums of integers.

An entry is rounded to a multiple of 2^-`fraction_bits`, which is level 0. One that is too large
for that goes into a separate sum at a higher level, where each level is 2^32 times as coarse. The
level follows from the entry alone, so it does not matter which rank has it, or how a tensor is cut.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyrank.core.distributed import (
    CommTimer,
    Counts,
    Group,
    all_reduce,
    all_reduce_async,
    all_reduce_counts,
)

_BITS_A_LEVEL = 32
_LEVELS = range(-5, 5)  # Enough for any finite float32.
_NOT_FINITE = _LEVELS.stop
_COUNTED = range(_LEVELS.start, _NOT_FINITE + 1)
# Kernels may round differently on memory that is not aligned as a new tensor's is.
ALIGNMENT = 16
# On a CPU, a chunk of floats stays in the cache, and so does a block of them once it is widened.
_CHUNK, _BLOCK = 1 << 18, 1 << 15


def _fast(tensor: Tensor) -> Any:
    """On a CPU, NumPy is quicker at extremes, and at adding 64-bit integers."""
    if not tensor.is_cpu:
        return tensor
    return (tensor.float() if tensor.dtype.itemsize == 2 else tensor).detach().numpy()


def _small_integers(values: Tensor, scale: Tensor) -> Tensor:
    """Round as adding the offset does, with 0 for an entry that is too large for that."""
    return (torch.where(values.abs() < 2.0**50 / scale, values, 0.0) * scale).round().long()


def _add_and_measure(
    sums: Tensor, values: Tensor, scale: Tensor, offset: Tensor, is_first: bool
) -> Tensor:
    # Inductor vectorizes a conversion to integers, but not a view of each float's bits.
    integers = _small_integers(values, scale)
    sums.copy_(integers if is_first else sums + integers + offset.view(torch.int64))
    return values.abs().amax()


@cache
def _fused_add() -> Callable[..., Tensor]:
    """One pass over memory. The integers are exact, so the choice of a kernel changes no bit."""
    return torch.compile(_add_and_measure, dynamic=True)


class FixedPointSum:
    """Adds lists of tensors of these sizes, here and then across ranks, in 64-bit fixed point.

    No sum may get more than `most_terms` terms from all ranks together. An entry that is not
    finite turns that entry's sum into NaN on every rank.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        device: torch.device,
        fraction_bits: int,
        most_terms: int,
        group: Group = None,
        waiting: CommTimer = nullcontext,
    ) -> None:
        self._sizes, self._fraction_bits = sizes, fraction_bits
        self._group, self._waiting = group, waiting
        self._rooms = [size + -size % ALIGNMENT for size in sizes]
        self._flat = torch.zeros(sum(self._rooms), dtype=torch.int64, device=device)
        self._padding = torch.zeros(ALIGNMENT, device=device)
        self._chunk = _CHUNK if device.type == "cpu" else max(1, len(self._flat))
        self._limit = 2.0 ** (62 - fraction_bits) / most_terms
        # Near this float64, floats lie 2^-fraction_bits apart. So adding it rounds an entry, and
        # the result's bits, less its own, are the integer: no conversion is needed.
        offset = np.array([1.5 * 2.0 ** (52 - fraction_bits)])
        self._offset, self._offset_bits = torch.tensor(offset, device=device), offset.view(np.int64)
        self._quick_limit = min(self._limit, 2.0 ** (50 - fraction_bits))
        # Having a dimension, this widens 16-bit floats. A Python float makes a slower kernel.
        self._fused_scale = torch.tensor([self._scale(0)], dtype=torch.float32, device=device)
        self._reset()

    def _reset(self) -> None:
        self._terms = 0
        self._other_levels: dict[int, Tensor] = {}
        self._deferred: list[Tensor] = []
        self._wait: Callable[[], object] | None = None

    def _scale(self, level: int) -> float:
        return 2.0 ** (self._fraction_bits - _BITS_A_LEVEL * level)

    def _chunks(self, tensors: Sequence[Tensor | None]) -> Iterator[Tensor]:
        """Yield the tensors laid end to end, as their sums are, a chunk at a time."""
        parts, length = list[Tensor](), 0
        for tensor, size, room in zip(tensors, self._sizes, self._rooms, strict=True):
            flat = self._padding.new_zeros(size) if tensor is None else tensor.reshape(-1)
            pieces = flat.split(self._chunk) if size > self._chunk else (flat,)
            for piece in (*pieces, self._padding[: room - size]) if room > size else pieces:
                if length and len(piece) == self._chunk:  # Joining it would copy it.
                    yield torch.cat(parts)
                    parts, length = [], 0
                parts.append(piece)
                length += len(piece)
                if length >= self._chunk:
                    yield torch.cat(parts) if parts[1:] else piece
                    parts, length = [], 0
        if length:
            yield torch.cat(parts)

    def add(
        self,
        tensors: Sequence[Tensor | None],
        fine: bool = False,
        defer_overflow_check: bool = False,
        compiled: bool = False,
    ) -> float:
        """Add one term to each sum. Return the largest magnitude, or infinity for a NaN.

        With `fine`, small entries go to levels below 0, and keep all of their precision. With
        `defer_overflow_check`, this returns 0 and does not wait for the device to tell the
        magnitude: the sums are then right only if all `deferred_extremes` lie below their limits.
        `compiled` gives the same sums in one pass, and needs a compiler.
        """
        largest, start = 0.0, 0
        for values in self._chunks(tensors):
            place = slice(start, start + len(values))
            sums, start, magnitude = self._flat[place], place.stop, 0.0
            is_added = compiled and not fine
            if is_added:
                constants = self._fused_scale, self._offset
                ends = [_fused_add()(sums, values.detach(), *constants, not self._terms)]
            elif values.is_cpu and not defer_overflow_check:
                ends = [(floats := _fast(values)).min(), floats.max()]
            else:
                ends = list(values.aminmax())
            if defer_overflow_check:
                self._deferred += ends
            else:
                found = [abs(end.item()) for end in ends]
                magnitude = math.inf if math.isnan(found[-1]) else max(found)
            if fine or magnitude >= self._quick_limit:
                if is_added:  # The fused kernel learns the magnitude only as it adds.
                    sums -= _small_integers(values, self._fused_scale) + self._offset_bits.item()
                self._accumulate(sums, self._sort_into_levels(values.double(), place, fine))
            elif not is_added:
                self._add_with_offset(sums, values)
            largest = max(largest, magnitude)
        self._terms += 1
        return largest

    def _accumulate(self, sums: Any, bits: Any) -> None:
        if self._terms:
            sums += bits
        else:
            subtract: Any = torch.sub if isinstance(sums, Tensor) else np.subtract
            subtract(bits, self._offset_bits.item(), out=sums)

    def _add_with_offset(self, sums: Tensor, values: Tensor) -> None:
        if not values.is_cpu:
            self._accumulate(sums, (values + self._offset).view(torch.int64))
            return
        integers, floats, offset = _fast(sums), _fast(values), self._offset.item()
        scratch = np.empty(min(_BLOCK, len(floats)))
        for start in range(0, len(floats), _BLOCK):
            block = floats[start : start + _BLOCK]
            wide = scratch[: len(block)]
            wide[:] = block
            wide += offset
            self._accumulate(integers[start : start + _BLOCK], wide.view(np.int64))

    def _sort_into_levels(self, values: Tensor, place: slice, fine: bool) -> Tensor:
        """Add the entries of other levels to their sums, and return the bits for level 0."""
        limits = values.new_tensor([self._limit * 2.0 ** (_BITS_A_LEVEL * n) for n in _LEVELS])
        levels = torch.bucketize(values.abs(), limits, right=True) + _LEVELS.start
        levels = levels.masked_fill(values == 0, 0) if fine else levels.clamp(min=0)

        def integers(level: int) -> Tensor:
            scaled = 1.0 if level == _NOT_FINITE else values * self._scale(level)
            return torch.where(levels == level, scaled, 0.0).round().long()

        for level in set(levels.unique().tolist()) - {0}:
            if level not in self._other_levels:
                self._other_levels[level] = torch.zeros_like(self._flat)
            self._other_levels[level][place] += integers(level)
        return integers(0) + self._offset_bits.item()

    def deferred_extremes(self) -> list[tuple[Tensor, float]]:
        """Return the extremes of the terms whose check is deferred, each with its limit."""
        return [(extreme, self._quick_limit) for extreme in self._deferred]

    def send(self) -> None:
        """Begin the all-reduce of level 0, once this rank has no more terms."""
        if self._wait is None:
            if self._terms > 1:  # The later terms have their offsets. Both wrap around alike.
                sums = _fast(self._flat)
                sums -= (self._offset_bits * (self._terms - 1)).item()
            elif not self._terms:
                self._flat.zero_()
            self._wait = all_reduce_async(self._flat, self._group)

    def counts(self) -> list[bool]:
        """Say which other levels this rank has used."""
        return [level in self._other_levels for level in _COUNTED]

    def undo_all_reduce(self, term: Sequence[Tensor | None] | None, fine: bool) -> None:
        """Undo `send`, and remove a term if this rank has one. Every rank has to call this."""
        self.send()
        assert self._wait
        with self._waiting():
            self._wait()
        if self._group and self._group.rank():  # The sum of all ranks goes on as rank 0's.
            self._flat.zero_()
        self._terms, self._wait = 1, None
        if term is None:
            return
        not_finite = self._other_levels.get(_NOT_FINITE)
        before = None if not_finite is None else not_finite.clone()
        self.add([None if tensor is None else -tensor for tensor in term], fine)
        if not_finite is not None:  # That level counts entries, whatever their sign.
            not_finite.neg_().add_(before, alpha=2)  # type: ignore[arg-type]

    def discard(self) -> None:
        """Forget the terms. Every rank has to call this."""
        self.send()
        assert self._wait
        with self._waiting():
            self._wait()
        self._reset()

    def take(self, dtype: torch.dtype, counts: Counts | None = None) -> list[Tensor]:
        """Return the flat sums over all ranks, and reset. Every rank has to call this.

        A caller that has already all-reduced `counts()` passes the result, to save a collective.
        """
        self.send()
        if counts is None:
            (counts,) = all_reduce_counts([self.counts()], self._group, self._waiting)
        other_levels = self._other_levels
        self.discard()  # This waits for the all-reduce, whose result stays in `_flat`.
        sums = self._flat.to(dtype).mul_(1 / self._scale(0))
        if counts.any():
            rest = self._all_reduce_levels(other_levels, counts)
            combined = self._flat.double() / self._scale(0) + rest
            sums = torch.where(rest == 0, sums, combined.to(dtype))
        parts = sums.split(self._rooms)
        return [part[:size] for part, size in zip(parts, self._sizes, strict=True)]

    def _all_reduce_levels(self, own: dict[int, Tensor], counts: Counts) -> Tensor:
        rest = torch.zeros_like(self._flat, dtype=torch.float64)
        for level in (level for level, used in zip(_COUNTED, counts, strict=True) if used):
            total = own[level] if level in own else torch.zeros_like(self._flat)
            all_reduce(total, self._group, self._waiting)
            if level == _NOT_FINITE:
                rest.masked_fill_(total > 0, math.nan)
            else:
                rest += total.double() / self._scale(level)
        return rest
