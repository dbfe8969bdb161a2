"""Sums of metrics over micro-batches, the same to the bit on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from everyrank.core.distributed import (
    CommTimer,
    Counts,
    Group,
    all_gather_object,
    all_reduce_counts,
)
from everyrank.core.tensors import to_floats


class Mean(NamedTuple):
    """A metric with a count of its own. Over many batches, it is all totals over all terms."""

    total: Tensor | float
    terms: Tensor | float
    """What the total is divided by: a number of terms, or the sum of their weights."""


def averages(sums: Mapping[str, Mean]) -> dict[str, Any]:
    """A mean of nothing is None. As 0, it could win as the lowest loss."""
    return {name: float(total) / float(n) if n else None for name, (total, n) in sums.items()}


def _exact_sum(numbers: Sequence[float]) -> float:
    # `fsum` rounds once, so the order does not matter. It refuses infinities of both signs.
    return math.fsum(numbers) if all(map(math.isfinite, numbers)) else sum(numbers)


class MetricSums:
    """Each micro-batch has cells of its own, so the all-reduce only gathers the floats' bits.

    Tensor-parallel ranks run the same micro-batches, and only the first of them contributes.
    """

    def __init__(
        self,
        micro_batches: int,
        group: Group,
        waiting: CommTimer = nullcontext,
        is_tp_rank_zero: bool = True,
    ) -> None:
        self._micro_batches, self._group, self._waiting = micro_batches, group, waiting
        self._contributes = is_tp_rank_zero
        self._names: list[str] = []
        self._pending: list[tuple[int, str, Mean]] = []
        self._local: dict[tuple[str, int], list[tuple[float, float]]] = {}

    def add(self, micro_batch_index: int, metrics: Mapping[str, Any], count: float = 0) -> None:
        """Take sums, which get `count` as their number of terms, and `Mean`s."""
        for name, value in metrics.items():
            total, terms = value if isinstance(value, Mean) else (value, count)
            total = total.detach() if isinstance(total, Tensor) else total
            self._pending.append((micro_batch_index, name, Mean(total, terms)))

    def pending_values(self) -> list[Any]:
        """Return what `set_values` needs as floats. They may still be on a device."""
        return [value for *_, mean in self._pending for value in mean]

    def set_values(self, floats: Sequence[float]) -> None:
        self._local = defaultdict(list)
        for (index, name, _), *pair in zip(self._pending, floats[::2], floats[1::2], strict=True):
            self._local[name, index].append((pair[0], pair[1]))
        self._pending = []

    def local_total(self, metric: str) -> float:
        local = (pairs for (name, _), pairs in self._local.items() if name == metric)
        return sum(total for pairs in local for total, _ in pairs)

    def counts(self) -> Counts:
        """The first number says whether this rank has a metric that the others have not met."""
        cells = np.zeros((len(self._names), 3, self._micro_batches))
        for (name, index), pairs in self._local.items():
            if self._contributes and name in self._names:
                sums = map(_exact_sum, zip(*pairs, strict=True))
                cells[self._names.index(name), :, index] = (*sums, 1)
        has_new_name = any(name not in self._names for name, _ in self._local)
        return np.append(has_new_name, cells.view(np.int64))

    def finish(self, counts: Counts | None = None) -> dict[str, Mean]:
        """Return the sums over all ranks. Every rank has to call this.

        A caller that has already all-reduced `counts()` passes the result, to save a collective.
        """
        if counts is None:
            self.set_values(to_floats(self.pending_values()))
        if counts is None or counts[0]:
            self._agree_on_names()
            (counts,) = all_reduce_counts([self.counts()], self._group, self._waiting)
        cells = counts[1:].view(np.float64).reshape(len(self._names), 3, self._micro_batches)
        return {
            name: Mean(_exact_sum(totals.tolist()), _exact_sum(terms.tolist()))
            for name, (totals, terms, is_there) in zip(self._names, cells, strict=True)
            if is_there.any()
        }

    def _agree_on_names(self) -> None:
        """New names come in the order of the micro-batches that first have them."""
        found = all_gather_object(list(self._local), self._group, self._waiting)
        in_order = sorted((key for of_rank in found for key in of_rank), key=lambda key: key[1])
        self._names = list(dict.fromkeys([*self._names, *(name for name, _ in in_order)]))
