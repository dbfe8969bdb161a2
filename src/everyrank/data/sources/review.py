"""Findings about a dataset of any kind: unused files, copies, its split, uneven fields."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath

import numpy as np

from everyrank.data.shards.codec import GROUP, STRATUM
from everyrank.data.sources import splits
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.duplicates import SampleHashes
from everyrank.data.sources.origins import Origins
from everyrank.data.sources.settings import SPLITS
from everyrank.data.sources.split_checks import counts_by_split
from everyrank.data.sources.split_settings import Split
from everyrank.data.sources.splits import DROPPED, TEST, TRAIN, UNASSIGNED, VALIDATION, Assignment
from everyrank.utils.findings import splits as codes

_MOST_EXTENSIONS = 10
_LARGEST_QUIET_GAP = 0.05


def passed_over(files: Iterable[str], read: Collection[str] | None) -> list[str]:
    if read is None:
        return []
    by_extension: dict[str, list[str]] = defaultdict(list)
    for name in sorted(set(files) - set(read)):
        by_extension[PurePosixPath(name).suffix.lower() or "without an extension"].append(name)
    groups = sorted(by_extension.items(), key=lambda group: -len(group[1]))
    parts = [f"{len(names):,} {extension} ({abridged(names, 1)})" for extension, names in groups]
    return [f"files that were passed over: {abridged(parts, _MOST_EXTENSIONS)}."] if parts else []


def _examples(keys: np.ndarray, origins: Origins) -> str:
    places = origins.columns(keys[:3].tolist())
    shown = (" ".join(f"row {v}" if k == "row" else str(v) for k, v in p.items()) for p in places)
    return "; ".join(shown) + "; ..." * (len(keys) > len(places))


def of_copies(splitter: splits.Splitter, chosen: Assignment, origins: Origins) -> None:
    """Account for the samples that were dropped as copies of held-out ones."""
    published = splitter.as_published == DROPPED
    if len(keys := np.flatnonzero(published)):
        codes.PUBLISHED_OVERLAP.report(
            f"the source repeats held-out samples in its training or validation part. The "
            f"{len(keys):,} copies there were dropped: {_examples(keys, origins)}"
        )
    if len(keys := np.flatnonzero((chosen == DROPPED) & ~published & ~splitter.unused(chosen))):
        codes.COPIES_DROPPED.report(
            f"{len(keys):,} copies of held-out samples, in other groups or at an earlier time, "
            f"were dropped: {_examples(keys, origins)}"
        )


def _overlaps(hashes: SampleHashes, chosen: Assignment) -> None:
    for number in (VALIDATION, TEST):
        known = hashes[chosen == number].are_among(hashes[chosen == TRAIN])
        if known.any():
            codes.IN_TRAINING_TOO.report(
                f"{known.sum():,} of {len(known):,} {SPLITS[number]} samples also occur in "
                "training, which flatters the scores. Remove  keep_duplicates_together: false"
            )


def _uneven_classes(strata: Sequence[str], chosen: Assignment) -> None:
    counts = counts_by_split(splits.numbered(splits.hashed(strata)), chosen)
    for split, own in zip(SPLITS, counts, strict=True):
        gap = np.abs(own - own.sum() * counts.sum(0) / counts.sum()).max()
        if gap > max(2, _LARGEST_QUIET_GAP * own.sum()):
            codes.UNEVEN_CLASSES.report(
                f"in spite of stratify, a class's share of the {split} split is "
                f"{100 * gap / own.sum():.0f} percentage points off its share of all samples."
            )


def _of_own_split(split: Split, given: Assignment) -> None:
    counts = np.bincount(given, minlength=DROPPED)
    if counts[UNASSIGNED]:
        codes.OWN_SPLIT.report(
            f"{counts[UNASSIGNED]:,} samples are in none of the source's own splits, and are "
            "trained on. To hold them out, put validation or test in their file's or folder's name."
        )
    if split.folds:
        held_out = counts[VALIDATION] + counts[TEST]
        codes.OWN_SPLIT.report(
            f"the folds are of the source's training part. The {held_out:,} samples"
            " that it holds out are left for also_test_on or everyrank evaluate."
        )


def of_splits(splitter: splits.Splitter, chosen: Assignment) -> None:
    split, keys = splitter.split, splitter.keys
    if split.keep_duplicates_together is False:
        _overlaps(splitter.hashes, chosen)
    if split.group_by and (others := splits.respelt(keys[GROUP])):
        pairs = (f"{first!r} and {other!r}" for other, first in others.items())
        codes.GROUPS_JOINED.report(
            f"groups by '{split.group_by}' that differ only in case or spaces count as one: "
            f"{abridged(pairs)}."
        )
    if splitter.has_own_split:
        _of_own_split(split, splitter.rows["split"])
    keeps_own_split = splitter.has_own_split and not split.folds
    for number, name in enumerate(SPLITS):
        is_wanted = split.shares[name] and not (keeps_own_split and number == TEST)
        if is_wanted and number not in chosen:
            codes.EMPTY_SPLIT.report(f"there are too few distinct samples for a {name} split.")
    if split.stratify:
        _uneven_classes(keys[STRATUM], chosen)


def uneven_fields(counts: Counter[str], samples: int) -> None:
    if rare := [f"'{field}' ({count:,})" for field, count in counts.items() if count < samples]:
        codes.UNEVEN_FIELDS.report(
            f"only some of the {samples:,} samples have the fields {abridged(rare, 6)}."
        )
