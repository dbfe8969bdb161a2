"""Decides which split each sample falls in: by ratio, group, class or time, or in folds."""

from collections.abc import Mapping, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from everyrank.core.order import derive_seed, scramble
from everyrank.data.shards.codec import GROUP, ORDER, STRATUM
from everyrank.data.sources.dates import chronological_ranks
from everyrank.data.sources.settings import SPLITS
from everyrank.data.sources.split_settings import Split
from everyrank.utils.errors import DataError

UNASSIGNED = len(SPLITS)
TRAIN, VALIDATION, TEST = range(len(SPLITS))
Assignment = NDArray[np.uint8]
"""Each sample's place in `SPLITS`."""
Identities = NDArray[np.uint64]
"""Samples with equal identities stay together."""
Keys = Mapping[str, Sequence[str]]
"""Each sample's value of `GROUP`, `ORDER` and `STRATUM`, as far as the settings name them."""


def _shuffled_units(identities: Identities, *seed: object) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct identities in a seeded order. Return each sample's, and their sizes."""
    shuffled = scramble(identities ^ np.uint64(derive_seed("split", *seed)))
    return np.unique(shuffled, return_inverse=True, return_counts=True)[1:]


def _cut(sizes: np.ndarray, split: Split) -> Assignment:
    """Put each unit in the split that its middle falls in."""
    ends = np.cumsum([split.shares[name] for name in SPLITS[:-1]]) * sizes.sum()
    chosen = np.searchsorted(ends, np.cumsum(sizes) - sizes / 2).astype(np.uint8)
    chosen[:1] = TRAIN
    return chosen


def by_ratio(identities: Identities, split: Split) -> Assignment:
    unit, sizes = _shuffled_units(identities, split.seed)
    return _cut(sizes, split)[unit]


def by_time(moments: NDArray[np.int64], split: Split) -> Assignment:
    """Training gets the earliest moments and test the latest, and each split at least one."""
    sizes = np.bincount(moments)
    wanted = [number for number, name in enumerate(SPLITS) if split.shares[name]]
    if len(sizes) < len(wanted):
        raise DataError(
            f"split.order_by: '{split.order_by}' has {len(sizes)} different values, too few for "
            f"{len(wanted)} splits. Name a finer one."
        )
    chosen = _cut(sizes, split)
    # Each split starts at least one moment after the last, and leaves one for each to come.
    places = np.arange(len(wanted))
    slack = np.maximum.accumulate(np.searchsorted(chosen, wanted) - places)
    starts = slack.clip(0, len(sizes) - len(wanted)) + places
    return np.array(wanted, np.uint8)[np.searchsorted(starts, moments, "right") - 1]


def balanced(
    identities: Identities, classes: np.ndarray, shares: Sequence[float], *seed: object
) -> NDArray[np.int64]:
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


def _deal(held: np.ndarray, label: int, count: int, shares: np.ndarray) -> NDArray[np.int64]:
    """Return the parts that `count` single samples of a class would go to, one after another."""
    most = np.ceil(shares * (held[:, label].sum() + count)).astype(np.int64) + 1
    parts = np.repeat(np.arange(len(shares)), most)
    already = held[parts, label] + np.concatenate([np.arange(seats) for seats in most])
    return parts[
        np.lexsort(((held.sum(1) / shares)[parts], (already + 0.5) / shares[parts]))[:count]
    ]


def joined(identities: Identities, contents: NDArray[np.uint64]) -> Identities:
    """Give one identity to all samples that are linked by equal identities or equal contents."""
    while True:
        before = identities
        for shared in (contents, before):
            values, group = np.unique(shared, return_inverse=True)
            least = np.full(len(values), np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(least, group, identities)
            identities = least[group]
        if (identities == before).all():
            return identities


def has_named_splits(given: Assignment) -> bool:
    """Whether the source names a training part and a held-out part. One alone is no split."""
    named = set(np.unique(given).tolist()) - {UNASSIGNED}
    return TRAIN in named and len(named) > 1


def hashed(names: Sequence[str]) -> Identities:
    encoded = (name.encode(errors="backslashreplace") for name in names)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(names))


def identities_of(rows: np.ndarray, keys: Keys, split: Split) -> Identities:
    identities = hashed(keys[GROUP]) if split.group_by else rows["identity"]
    return joined(identities, rows["content"]) if split.keep_duplicates_together else identities


def _require_units(identities: Identities, parts: int, what: str, split: Split) -> None:
    if (count := len(np.unique(identities))) < parts:
        units = f"groups by '{split.group_by}'" if split.group_by else "distinct samples"
        raise DataError(f"split: there are {count} {units}, too few for {parts} {what}.")


def _by_shares(
    identities: Identities,
    classes: np.ndarray,
    shares: Mapping[str, float],
    split: Split,
    *seed: int,
) -> Assignment:
    wanted = {SPLITS.index(name): share for name, share in shares.items() if share}
    _require_units(identities, len(wanted), "splits", split)
    parts = balanced(identities, classes, list(wanted.values()), split.seed, *seed)
    return np.array(list(wanted), np.uint8)[parts]


def _folds(identities: Identities, classes: np.ndarray, split: Split) -> list[Assignment]:
    assert split.folds
    _require_units(identities, split.folds, "folds", split)
    fold_of = balanced(identities, classes, [1 / split.folds] * split.folds, split.seed)
    folds = []
    for fold in range(split.folds):
        chosen, rest = np.full(len(identities), TEST, np.uint8), fold_of != fold
        shares = {"train": 1 - split.validation, "validation": split.validation}
        chosen[rest] = _by_shares(identities[rest], classes[rest], shares, split, fold)
        folds.append(chosen)
    return folds


def assign(rows: np.ndarray, keys: Keys, split: Split) -> list[Assignment]:
    """Return one assignment for each fold, or else only one, which keeps the source's own split."""
    identities = identities_of(rows, keys, split)
    classes = np.zeros(len(rows), np.int64)
    if split.stratify:
        classes = np.unique(hashed(keys[STRATUM]), return_inverse=True)[1]
    if split.folds:
        return _folds(identities, classes, split)
    chosen = rows["split"].copy()
    loose = chosen == UNASSIGNED if has_named_splits(chosen) else np.ones(len(rows), bool)
    if not loose.any():
        return [chosen]
    if split.order_by:
        moments = chronological_ranks(keys[ORDER], split.date_format)[loose]
        chosen[loose] = by_time(np.unique(moments, return_inverse=True)[1], split)
    elif split.group_by or split.stratify:
        chosen[loose] = _by_shares(identities[loose], classes[loose], split.shares, split)
    else:
        chosen[loose] = by_ratio(identities[loose], split)
    return [chosen]
