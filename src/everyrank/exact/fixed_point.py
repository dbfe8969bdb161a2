"""Sums of tensors that come out the same in any order, because they are sums of integers.

A term is rounded to a multiple of 2^-`fraction_bits`, which is level 0. One that is too large for
that goes into a separate sum at a higher level, where each level is 2^16 times as coarse. The
level follows from the term alone, so it does not matter which rank has it, or what came before.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from everyrank.exact.peers import Group, Waiting, add_up

_BITS_A_LEVEL = 16
_LEVELS = range(-10, 9)  # Enough for any finite float32.


class FixedPointSum:
    """Adds lists of tensors, here and then across ranks, in 64-bit fixed point.

    No sum may get more than `most_terms` terms from all ranks together. A term that is not finite
    turns that tensor's sum into NaN on every rank.
    """

    def __init__(
        self,
        like: Sequence[Tensor],
        fraction_bits: int,
        most_terms: int,
        group: Group = None,
        waiting: Waiting = nullcontext,
    ) -> None:
        self._fraction_bits, self._group, self._waiting = fraction_bits, group, waiting
        self._limit = 2.0 ** (62 - fraction_bits) / most_terms
        sizes = [tensor.numel() for tensor in like]
        device = like[0].device if like else None
        self._flat = torch.zeros(sum(sizes) + 3 * len(like), dtype=torch.int64, device=device)
        *parts, self._tallies = self._flat.split([*sizes, 3 * len(like)])
        self._sums = [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._flat.zero_()
        self._terms, self._faults = [0] * len(self._sums), [0] * len(self._sums)
        self._other_levels: dict[tuple[int, int], Tensor] = {}

    def _scale(self, level: int) -> float:
        return 2.0 ** (self._fraction_bits - _BITS_A_LEVEL * level)

    def _level(self, largest: float, finest: int) -> int | None:
        """Return the finest level that holds a term, or None if there is none."""
        for level in range(finest if largest else 0, _LEVELS.stop):
            if largest < self._limit * 2.0 ** (_BITS_A_LEVEL * level):
                return level
        return None

    def add(self, tensors: Sequence[Tensor | None], fine: bool = False) -> float:
        """Add one term to each sum, or none where it is None. Return the largest magnitude.

        With `fine`, small terms go to levels below 0, and keep all of their precision.
        """
        terms = {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}
        magnitudes = _magnitudes(list(terms.values()))
        for (place, term), largest in zip(terms.items(), magnitudes, strict=True):
            self._terms[place] += 1
            level = self._level(largest, _LEVELS.start if fine else 0)
            if level is None:
                self._faults[place] += 1
            elif level == 0:
                wide = term if term.element_size() >= 4 else term.float()
                # Not in place: autograd may give two parameters one tensor as their gradient.
                self._sums[place] += (wide * self._scale(0)).round_().long()
            else:
                whole = (term.double() * self._scale(level)).round_().long()
                self._other_levels[place, level] = self._other_levels.get((place, level), 0) + whole
        return max(magnitudes, default=0.0)

    def take(self, dtype: torch.dtype) -> list[Tensor | None]:
        """Return the sums over all ranks, None where nothing was added, and start afresh."""
        if not self._sums:
            return []
        beyond = {place for place, _ in self._other_levels}
        has_levels = [int(place in beyond) for place in range(len(self._sums))]
        self._tallies.copy_(torch.tensor([*self._terms, *self._faults, *has_levels]))
        add_up(self._flat, self._group, self._waiting)
        terms, faults, has_levels = self._tallies.view(3, -1).tolist()
        rest = self._add_up_other_levels() if any(has_levels) else {}
        sums: list[Tensor | None] = []
        for place, total in enumerate(self._sums):
            unit = math.nan if faults[place] else 1 / self._scale(0)
            if place in rest:
                sums.append((total.double() * unit + rest[place]).to(dtype))
            else:
                sums.append(total.to(dtype).mul_(unit) if terms[place] else None)
        self._start_afresh()
        return sums

    def _add_up_other_levels(self) -> dict[int, Tensor]:
        """Return, in float64, what all ranks have added to each sum outside level 0."""
        used = torch.zeros(len(self._sums), len(_LEVELS), dtype=torch.int64)
        for place, level in self._other_levels:
            used[place, _LEVELS.index(level)] = 1
        add_up(used, self._group, self._waiting)
        keys = [(place, _LEVELS[column]) for place, column in used.nonzero().tolist()]
        own = [self._other_levels.pop(key, torch.zeros_like(self._sums[key[0]])) for key in keys]
        flat = add_up(torch.cat([part.flatten() for part in own]), self._group, self._waiting)
        rest: dict[int, Tensor] = {}
        for (place, level), part in zip(keys, flat.split([p.numel() for p in own]), strict=True):
            value = part.view_as(self._sums[place]).double() / self._scale(level)
            rest[place] = rest.get(place, 0) + value
        return rest


def _magnitudes(tensors: list[Tensor]) -> list[float]:
    """Return each tensor's largest absolute value, with one wait for the device."""
    ends = [end for t in tensors for end in (t.aminmax() if t.numel() else t.new_zeros(2))]
    return torch.stack(ends).abs().view(-1, 2).amax(dim=1).tolist() if ends else []
