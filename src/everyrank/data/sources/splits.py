"""Decides which split each sample falls in: by ratio, group, class or time, or in folds."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from everyrank.data.shards.codec import GROUP, ORDER, STRATUM
from everyrank.data.sources import duplicates, shares
from everyrank.data.sources.dates import chronological_ranks
from everyrank.data.sources.duplicates import Mask, SampleHashes
from everyrank.data.sources.settings import SPLITS
from everyrank.data.sources.shares import Identities
from everyrank.data.sources.split_settings import Split
from everyrank.utils.errors import DataError

TRAIN, VALIDATION, TEST, UNASSIGNED, DROPPED = range(len(SPLITS) + 2)
Assignment = NDArray[np.uint8]
"""Each sample's place in `SPLITS`, or else `DROPPED`."""
Keys = Mapping[str, Sequence[str]]
"""Each sample's value of `GROUP`, `ORDER` and `STRATUM`, as far as the settings name them."""

FEWEST_TO_CUT = 10
"""Training samples, for a validation split to be cut from them unasked."""
_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES = 0.1, 10_000
_MOST_TO_STRATIFY_UNASKED = 20_000
_LARGEST_CHAIN = 0.1


def has_named_splits(given: Assignment) -> bool:
    """Whether the source names a held-out part, and has other samples to train on."""
    counts = np.bincount(given, minlength=DROPPED)
    return bool(counts[[VALIDATION, TEST]].any() and counts[[TRAIN, UNASSIGNED]].any())


def hashed(names: Sequence[str]) -> Identities:
    encoded = (name.encode(errors="backslashreplace") for name in names)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(names))


def numbered(values: np.ndarray) -> NDArray[np.int64]:
    return np.unique(values, return_inverse=True)[1]


def respelt(groups: Sequence[str]) -> dict[str, str]:
    """Map each name that differs from another only in case or spaces to the first of them."""
    first: dict[str, str] = {}
    found = {}
    for name in sorted(set(groups)):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        if first.setdefault(plain, name) != name:
            found[name] = first[plain]
    return found


def groups_of(names: Sequence[str]) -> Identities:
    others = respelt(names)
    return hashed(list(map(others.get, names, names)) if others else names)


def moments_of(keys: Keys, split: Split) -> NDArray[np.int64]:
    """Rank the samples by time. A group's samples all have the time of its first."""
    moments = chronological_ranks(keys[ORDER], split.date_format)
    if not split.group_by:
        return moments
    group = numbered(groups_of(keys[GROUP]))
    first = np.full(group.max() + 1, moments.max())
    np.minimum.at(first, group, moments)
    return first[group]


def _without_chains(apart: Identities, together: Identities, contents: Identities) -> Identities:
    """One blank scan can link most patients, and one footer most documents. Those stay apart."""
    _, first, unit = np.unique(together, return_index=True, return_inverse=True)
    sizes, part = np.bincount(unit), numbered(apart)
    largest_part = np.zeros_like(sizes)
    np.maximum.at(largest_part, unit, np.bincount(part)[part])
    is_mixed = np.bincount(unit, contents != contents[first][unit]) > 0
    is_chain = is_mixed & (sizes > 2 * largest_part) & (sizes > _LARGEST_CHAIN * len(unit))
    return np.where(is_chain[unit], apart, together)


class Splitter:
    """Labels decide nothing but the strata, and whether the table counts as oversampled."""

    def __init__(
        self,
        rows: np.ndarray,
        keys: Keys,
        hashes: SampleHashes,
        split: Split,
        is_oversampled: bool = False,
    ) -> None:
        if split.keep_duplicates_together:
            hashes = replace(hashes, chance=0.0)
        self.rows, self.keys, self.hashes, self.split = rows, keys, hashes, split
        self.has_own_split = has_named_splits(rows["split"])
        self._repeats = duplicates.repeats_in(hashes.contents)
        are_copies = duplicates.are_copies(self._repeats, len(rows), hashes.chance)
        self._are_by_chance = bool(self._repeats) and not (are_copies or is_oversampled)

    @cached_property
    def units(self) -> Identities:
        """Samples of one unit fall in the same split."""
        split, given = self.split, self.rows["identity"]
        units = self.hashes.groups if split.group_by else given
        if split.keep_duplicates_together is False:
            return units
        if self._are_by_chance:  # Some readers' identity is the content, which says nothing here.
            return units if split.group_by else np.arange(len(given), dtype=np.uint64)
        for links in [given] * bool(split.group_by) + [self.hashes.contents] * bool(self._repeats):
            units = _without_chains(units, duplicates.joined(units, links), links)
        return units

    @cached_property
    def _strata(self) -> NDArray[np.int64] | None:
        return numbered(hashed(self.keys[STRATUM])) if self.split.stratify else None

    @cached_property
    def _moments(self) -> NDArray[np.int64]:
        return moments_of(self.keys, self.split)

    def _parts(
        self, among: Mask, sizes: list[float], what: str, strata: np.ndarray | None, *seed: int
    ) -> shares.Parts:
        split = self.split
        if split.order_by:
            moments = numbered(self._moments[among])
            if (count := moments.max() + 1) < len(sizes):
                of = f" at the starts of the groups by '{split.group_by}'" * bool(split.group_by)
                raise DataError(
                    f"split.order_by: '{split.order_by}' has {count} different values{of}, too few "
                    f"for {len(sizes)} {what}. Name a finer one."
                )
            return shares.in_order(moments, sizes)
        units = self.units[among]
        if not (split.group_by or split.folds or strata is not None):
            return shares.at_random(units, sizes, split.seed, *seed)
        if (count := len(np.unique(units))) < len(sizes):
            kind = f"groups by '{split.group_by}'" if split.group_by else "distinct samples"
            raise DataError(f"split: there are {count} {kind}, too few for {len(sizes)} {what}.")
        classes = np.zeros(len(units), np.int64) if strata is None else numbered(strata[among])
        return shares.balanced(units, classes, sizes, split.seed, *seed)

    def _divide(
        self, chosen: Assignment, of: Mapping[str, float], strata: np.ndarray | None, *seed: int
    ) -> Assignment:
        """Share out the samples that are in the training split so far."""
        wanted = {SPLITS.index(name): share for name, share in of.items() if share}
        divided, among = chosen.copy(), chosen == TRAIN
        if len(wanted) > 1:
            parts = self._parts(among, list(wanted.values()), "splits", strata, *seed)
            divided[among] = np.array(list(wanted), np.uint8)[parts]
        return divided

    def _with_validation(self, chosen: Assignment, *seed: int) -> Assignment:
        share = 0 if VALIDATION in chosen else self.split.validation
        return self._divide(chosen, {"train": 1 - share, "validation": share}, self._strata, *seed)

    @cached_property
    def _may_have_copies(self) -> bool:
        has_repeats = self._repeats or duplicates.repeats_in(self.hashes.identities)
        return bool(has_repeats) and self.split.keep_duplicates_together is not False

    def _without_copies(self, chosen: Assignment, is_published: bool = False) -> Assignment:
        """Drop the copies of held-out samples that could not be kept on their side."""
        if not self._may_have_copies or (self._are_by_chance and not is_published):
            return chosen
        hashes, chosen = self.hashes, chosen.copy()
        for held_out in (TEST, VALIDATION):
            if held_out in chosen:
                earlier = np.flatnonzero(chosen < held_out)
                are_copies = hashes[earlier].are_copies_of(hashes[chosen == held_out])
                chosen[earlier[are_copies]] = DROPPED
        if TRAIN not in chosen:
            raise DataError(
                "every training sample is also held out, so none is left to train on. Remove the "
                "copies from the source."
            )
        return chosen

    def _folds(self, chosen: Assignment) -> list[Assignment]:
        """By time, the first of one more parts is only trained on, and no fold sees later ones."""
        split, among, folds = self.split, chosen == TRAIN, []
        assert split.folds
        count = split.folds + bool(split.order_by)
        what = f"periods of {split.folds} folds" if split.order_by else "folds"
        parts = self._parts(among, [1 / count] * count, what, self._strata)
        for fold, tested in enumerate(range(count - split.folds, count)):
            is_unused = (parts > tested) & bool(split.order_by)
            own = np.full(len(chosen), DROPPED, np.uint8)
            own[among] = np.select([parts == tested, is_unused], [TEST, DROPPED], TRAIN)
            folds.append(self._without_copies(self._with_validation(own, fold)))
        return folds

    def unused(self, chosen: Assignment) -> Mask:
        """Return the samples that are no part of a fold: held out by the source, or too late."""
        if not self.split.folds:
            return np.zeros(len(chosen), bool)
        unused = self.as_published != TRAIN
        if self.split.order_by:
            unused |= self._moments > self._moments[chosen == TEST].max()
        return unused

    @cached_property
    def as_published(self) -> Assignment:
        """The source's own split, without copies. What that does not hold out is for training."""
        given, chosen = self.rows["split"], np.full(len(self.rows), TRAIN, np.uint8)
        if not self.has_own_split:
            return chosen
        return self._without_copies(np.where(given == UNASSIGNED, chosen, given), True)

    def assign(self) -> list[Assignment]:
        """Return one assignment for each fold, or else only one."""
        chosen = self.as_published
        if self.split.folds:
            return self._folds(chosen)
        if self.has_own_split:
            return [self._without_copies(self._with_validation(chosen))]
        return [self._without_copies(self._divide(chosen, self.split.shares, self._strata))]

    def for_choosing(self, chosen: Assignment, has_classes: bool) -> Assignment | None:
        """Cut a validation split from the training split. None if it needs none or is too small.

        A source's only held-out part gives the reported score, so it becomes the test split.
        """
        if VALIDATION in chosen:
            if TEST in chosen or VALIDATION not in self.as_published:
                return None
            chosen = np.where(chosen == VALIDATION, np.uint8(TEST), chosen)
        split, among = self.split, chosen == TRAIN
        units = self._moments if split.order_by else self.units
        if (count := int(among.sum())) < FEWEST_TO_CUT or np.ptp(units[among]) == 0:
            return None
        share = min(_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES / count)
        wanted, strata = {"train": 1 - share, "validation": share}, self._strata
        if has_classes and count <= _MOST_TO_STRATIFY_UNASKED:  # Or training could lose a class.
            strata = self.rows["label"]
        cut = self._divide(chosen, wanted, strata)
        if VALIDATION not in cut:  # Every class is too small to give a sample.
            cut = self._divide(chosen, wanted, None)
        return self._without_copies(cut)
