"""Seeded orders and even shares. They use no library's generator, so no upgrade changes them."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends on every part and on nothing else."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Map 64-bit integers one to one onto integers that look random (SplitMix64's finaliser)."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def permutation(count: int, *seed_parts: object) -> NDArray[np.int64]:
    """Return the numbers below `count` in a uniformly shuffled order."""
    seed = np.uint64(derive_seed(*seed_parts))
    return np.argsort(scramble(np.arange(count, dtype=np.uint64) + seed))


def first_of_permutation(count: int, most: int, *seed_parts: object) -> NDArray[np.int64]:
    """Return `permutation(count, ...)[:most]`, with memory for little more than that."""
    seed, kept = np.uint64(derive_seed(*seed_parts)), np.zeros(0, np.uint64)
    at_once = max(most, 1 << 16)
    for first in range(0, count, at_once):
        kept = np.append(kept, np.arange(first, min(first + at_once, count), dtype=np.uint64))
        if len(kept) > most:
            kept = kept[np.argpartition(scramble(kept + seed), most)[:most]]
    return kept[np.argsort(scramble(kept + seed))].astype(np.int64)


def share(count: int, part: int, parts: int) -> slice:
    """Return one of `parts` consecutive slices of `count` items, as even as can be."""
    return slice(count * part // parts, count * (part + 1) // parts)
