"""Sums of tensors that come out the same in any order, because they are sums of integers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from everyrank.parallel.ranks import Ranks


class FixedPointSum:
    """Adds lists of tensors, here and then across ranks, in 64-bit fixed point.

    Terms are rounded to multiples of 2^-`fraction_bits`. A term so large that `most_terms` of
    them could overflow, or one that is not finite, turns that tensor's sum into NaN on every rank.
    """

    def __init__(self, like: Sequence[Tensor], fraction_bits: int, most_terms: int) -> None:
        self._scale = 2.0**fraction_bits
        self.largest_term = 2.0 ** (62 - fraction_bits) / most_terms
        sizes = [tensor.numel() for tensor in like]
        device = like[0].device if like else None
        self._flat = torch.zeros(sum(sizes) + 2 * len(like), dtype=torch.int64, device=device)
        *parts, self._terms, self._faults = self._flat.split([*sizes, len(like), len(like)])
        self._own_terms = [0] * len(like)  # On the host, so that `add` never waits for a GPU.
        self._sums = [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]

    def add(self, tensors: Sequence[Tensor | None]) -> None:
        """Add one term to each sum, or none where it is None. The tensors are overwritten."""
        extremes, nothing = [], self._flat.new_zeros((), dtype=torch.float32)
        for place, (total, tensor) in enumerate(zip(self._sums, tensors, strict=True)):
            self._own_terms[place] += tensor is not None
            if tensor is None or not tensor.numel():
                extremes += [nothing, nothing]
                continue
            term = tensor if tensor.element_size() >= 4 else tensor.float()
            extremes += torch.aminmax(term)
            total += term.mul_(self._scale).round_().long()
        if extremes:
            in_range = torch.stack(extremes).abs().view(-1, 2) < self.largest_term
            self._faults += ~in_range.all(dim=1)

    def take(self, ranks: Ranks, dtype: torch.dtype) -> list[Tensor | None]:
        """Return the sums over all ranks, None where nothing was added, and start afresh."""
        if not self._sums:
            return []
        self._terms.copy_(torch.tensor(self._own_terms))
        ranks.add_up(self._flat)
        terms, faults = self._terms.tolist(), self._faults.tolist()
        sums = [
            total.to(dtype).mul_(torch.nan if fault else 1 / self._scale) if count else None
            for total, count, fault in zip(self._sums, terms, faults, strict=True)
        ]
        self._flat.zero_()
        self._own_terms = [0] * len(sums)
        return sums
