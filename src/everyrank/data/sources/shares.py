"""Divides samples into parts of given shares: at random, by time, or class by class."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from everyrank.core.order import derive_seed, scramble

Identities = NDArray[np.uint64]
"""Samples with equal identities stay together."""
Parts = NDArray[np.int64]
"""Each sample's place in the list of shares."""


def _shuffled_units(identities: Identities, *seed: object) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct identities in a seeded order. Return each sample's, and their sizes."""
    shuffled = scramble(identities ^ np.uint64(derive_seed("split", *seed)))
    return np.unique(shuffled, return_inverse=True, return_counts=True)[1:]


def _cut(sizes: np.ndarray, shares: Sequence[float]) -> Parts:
    """Put each unit in the part that its middle falls in."""
    ends = np.cumsum(shares[:-1]) * sizes.sum()
    parts = np.searchsorted(ends, np.cumsum(sizes) - sizes / 2)
    parts[:1] = 0
    return parts


def in_order(units: NDArray[np.int64], shares: Sequence[float]) -> Parts:
    """The first part gets the lowest of the units, which count from 0. Each gets at least one."""
    sizes, places = np.bincount(units), np.arange(len(shares))
    # Each part starts at least one unit after the last, and leaves one for each to come.
    slack = np.maximum.accumulate(np.searchsorted(_cut(sizes, shares), places) - places)
    starts = slack.clip(0, len(sizes) - len(shares)) + places
    return np.searchsorted(starts, units, "right") - 1


def at_random(identities: Identities, shares: Sequence[float], *seed: object) -> Parts:
    """A part stays empty only if its share is less than a sample, or the units are too few."""
    unit, sizes = _shuffled_units(identities, *seed)
    if len(sizes) >= len(shares) and min(shares) * len(unit) >= 1:
        return in_order(unit, shares)
    return _cut(sizes, shares)[unit]


def balanced(
    identities: Identities, classes: np.ndarray, shares: Sequence[float], *seed: object
) -> Parts:
    """Return each sample's part, so that each part gets its share of every class.

    Each unit goes to the part that is furthest below its share of the unit's classes, as seats do
    in the Sainte-Laguë method. Large units go first, so that small ones can even out the rest.
    """
    unit, sizes = _shuffled_units(identities, *seed)
    totals, weights = np.bincount(classes), np.array(shares, float)[:, None]
    held = np.zeros((len(shares), len(totals)))
    part_of = np.empty(len(sizes), np.int64)
    # Samples that stand alone are dealt out in bulk, unless a part could then stay empty.
    is_single = sizes == 1 if len(sizes) > 10 / min(shares) else np.zeros(len(sizes), bool)
    members, ends = np.argsort(unit, kind="stable"), np.cumsum(sizes)
    # Within a power of two the order stays shuffled, so that the seed matters.
    in_turn = np.argsort(-np.frexp(sizes)[1], kind="stable")
    for turn, number in enumerate(in_turn[~is_single[in_turn]]):
        own = classes[members[ends[number] - sizes[number] : ends[number]]]
        present, counts = np.unique(own, return_counts=True)
        fullness = ((held[:, present] + counts / 2) / weights * counts / totals[present] ** 2).sum(
            1
        )
        filled = held.sum(1)
        if len(sizes) - turn <= (filled == 0).sum():
            fullness[filled > 0] = np.inf
        part_of[number] = part = np.lexsort((filled / weights[:, 0], fullness))[0]
        held[part, present] += counts
    singles = np.flatnonzero(is_single)
    class_of_single = classes[members[ends[singles] - 1]]
    for label in np.unique(class_of_single):
        own = singles[class_of_single == label]
        part_of[own] = _deal(held, label, len(own), weights[:, 0])
        held[:, label] += np.bincount(part_of[own], minlength=len(shares))
    return part_of[unit]


def _deal(held: np.ndarray, label: int, count: int, shares: np.ndarray) -> Parts:
    """Return the parts that `count` single samples of a class would go to, one after another."""
    most = np.ceil(shares * (held[:, label].sum() + count)).astype(np.int64) + 1
    parts = np.repeat(np.arange(len(shares)), most)
    already = held[parts, label] + np.concatenate([np.arange(seats) for seats in most])
    return parts[
        np.lexsort(((held.sum(1) / shares)[parts], (already + 0.5) / shares[parts]))[:count]
    ]
