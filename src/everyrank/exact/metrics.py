"""Sums of metrics over a step's micro-batches, the same to the bit on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from everyrank.exact.peers import Group, Tally, Waiting, add_up_tallies, size_of

Sums = dict[str, tuple[float, int]]
"""For each metric, its total and how many terms that has."""


def _total(numbers: Sequence[float]) -> float:
    # `fsum` rounds once, so the order does not matter. It refuses infinities of both signs.
    return math.fsum(numbers) if all(map(math.isfinite, numbers)) else sum(numbers)


class MetricSums:
    """Each micro-batch has its own cells in a tally, so adding tallies only gathers their bits."""

    def __init__(self, slots: int, group: Group, waiting: Waiting, speaks: bool = True) -> None:
        """Of the ranks that run the same micro-batches, only one `speaks`."""
        self._slots, self._group, self._waiting, self._speaks = slots, group, waiting, speaks
        self._names: list[str] = []
        self._unread: list[tuple[int, str, Any, Any]] = []
        self._own: dict[tuple[str, int], list[tuple[float, int]]] = {}

    def add(self, slot: int, metrics: Mapping[str, tuple[Any, Any]]) -> None:
        for name, (total, terms) in metrics.items():
            value = total.detach() if isinstance(total, torch.Tensor) else total
            self._unread.append((slot, name, value, terms))

    def unread(self) -> list[Any]:
        """Return the values that `read` needs as numbers. They may be on a device."""
        return [value for *_, total, terms in self._unread for value in (total, terms)]

    def read(self, numbers: Sequence[float]) -> None:
        self._own = defaultdict(list)
        for (slot, name, *_), total, terms in zip(
            self._unread, numbers[::2], numbers[1::2], strict=True
        ):
            self._own[name, slot].append((total, int(terms)))
        self._unread = []

    def own_total(self, metric: str) -> float:
        own = (parts for (name, _), parts in self._own.items() if name == metric)
        return sum(total for parts in own for total, _ in parts)

    def tally(self) -> Tally:
        """The first number says whether this rank has a metric that the others have not met."""
        cells = np.zeros((len(self._names), 3, self._slots), np.int64)
        for (name, slot), parts in self._own.items():
            if self._speaks and name in self._names:
                totals, terms = zip(*parts, strict=True)
                bits = np.float64(_total(totals)).view(np.int64)
                cells[self._names.index(name), :, slot] = (bits, sum(terms), 1)
        return np.append(any(name not in self._names for name, _ in self._own), cells)

    def take(self, tally: Tally) -> Sums:
        """Return the sums from the tally of all ranks. Every rank has to call this."""
        if tally[0]:
            self._agree_on_names()
            (tally,) = add_up_tallies([self.tally()], self._group, self._waiting)
        cells = tally[1:].reshape(len(self._names), 3, self._slots)
        return {
            name: (_total(bits.view(np.float64).tolist()), int(terms.sum()))
            for name, (bits, terms, is_there) in zip(self._names, cells, strict=True)
            if is_there.any()
        }

    def _agree_on_names(self) -> None:
        known = [{name for name, _ in self._own}] * size_of(self._group)
        if len(known) > 1:
            with self._waiting():
                dist.all_gather_object(known, known[0], group=self._group)
        self._names = sorted(set(self._names).union(*known))
