"""Averages of metrics over micro-batches, the same to the bit in any order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from everyrank.tasks.base import Mean

Sums = dict[str, Mean]


@torch.no_grad()
def as_sums(values: Mapping[str, Any], count: int) -> Sums:
    """Give `count` to each value that has no count of its own."""
    means = {name: v if isinstance(v, Mean) else Mean(v, count) for name, v in values.items()}
    return {name: Mean(float(total), int(terms)) for name, (total, terms) in means.items()}


def means_of(parts: Sequence[Sums]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        totals, terms = zip(*(part[name] for part in parts if name in part), strict=True)
        # `fsum` rounds once, so the order of the terms does not matter.
        means[name] = math.fsum(totals) / max(1, sum(terms))
    return means
