"""Decides which split each sample falls in."""

import numpy as np
from numpy.typing import NDArray

from everyrank.core.order import derive_seed, scramble
from everyrank.data.sources.settings import SPLITS, Split

UNASSIGNED = len(SPLITS)
_TRAIN = SPLITS.index("train")


def by_ratio(identities: NDArray[np.uint64], split: Split) -> NDArray[np.uint8]:
    """Shuffle the distinct identities and cut by the shares, so that equals stay together."""
    seed = np.uint64(derive_seed("split", split.seed))
    _, group, sizes = np.unique(
        scramble(identities ^ seed), return_inverse=True, return_counts=True
    )
    ends = np.cumsum([split.shares[name] for name in SPLITS[:-1]]) * len(identities)
    middles = np.cumsum(sizes) - sizes / 2
    chosen = np.searchsorted(ends, middles).astype(np.uint8)
    chosen[:1] = _TRAIN
    return chosen[group]


def joined(identities: NDArray[np.uint64], contents: NDArray[np.uint64]) -> NDArray[np.uint64]:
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


def has_named_splits(given: NDArray[np.uint8]) -> bool:
    """Whether the source names a training part and a held-out part. One alone is no split."""
    named = set(np.unique(given).tolist()) - {UNASSIGNED}
    return _TRAIN in named and len(named) > 1


def assign(
    given: NDArray[np.uint8], identities: NDArray[np.uint64], split: Split
) -> NDArray[np.uint8]:
    """Return each sample's place in `SPLITS`: the source's own, or else by ratio."""
    if not has_named_splits(given):
        return by_ratio(identities, split)
    chosen, loose = given.copy(), given == UNASSIGNED
    chosen[loose] = by_ratio(identities[loose], split)
    return chosen
