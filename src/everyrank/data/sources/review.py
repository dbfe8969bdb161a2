"""Warnings about a dataset of any kind: unused files, leaks between splits, uneven fields."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath

import numpy as np

from everyrank.data.shards.codec import STRATUM
from everyrank.data.sources import splits
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.settings import SPLITS
from everyrank.data.sources.split_checks import counts_by_split
from everyrank.data.sources.split_settings import Split
from everyrank.utils.findings.splits import UNEVEN_FIELDS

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


def _occur_in(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`np.isin(values, values[places])`, which takes several times as long."""
    distinct, numbers = np.unique(values, return_inverse=True)
    return np.bincount(numbers[places], minlength=len(distinct)).astype(bool)[numbers]


def _overlaps(rows: np.ndarray, chosen: np.ndarray, fix: str) -> Iterable[str]:
    train = chosen == SPLITS.index("train")
    known = _occur_in(rows["content"], train) | _occur_in(rows["identity"], train)
    for number, split in list(enumerate(SPLITS))[1:]:
        if count := int(known[chosen == number].sum()):
            total = int((chosen == number).sum())
            yield f"{count:,} of {total:,} {split} samples also occur in training. {fix}"


def _uneven_classes(strata: Sequence[str], chosen: np.ndarray) -> Iterable[str]:
    counts = counts_by_split(np.unique(splits.hashed(strata), return_inverse=True)[1], chosen)
    for split, own in zip(SPLITS, counts, strict=True):
        gap = np.abs(own - own.sum() * counts.sum(0) / counts.sum()).max()
        if gap > max(2, _LARGEST_QUIET_GAP * own.sum()):
            yield (
                f"in spite of stratify, a class's share of the {split} split is "
                f"{100 * gap / own.sum():.0f} percentage points off its share of all samples."
            )


def of_splits(split: Split, rows: np.ndarray, keys: splits.Keys, chosen: np.ndarray) -> list[str]:
    has_own_split = splits.has_named_splits(rows["split"])
    keeps_own_split = has_own_split and not split.folds
    if keeps_own_split:
        fix = "The source's own split puts them there."
    elif split.order_by:
        fix = "They recur at a later time."
    else:
        fix = "Add  split: {keep_duplicates_together: true}  to keep them on one side."
    warnings = list(_overlaps(rows, chosen, fix))
    if has_own_split and split.folds:
        warnings.append(
            "the folds take in all samples, also those that the source holds out. To spare them, "
            "name only its training part as the source."
        )
    if not keeps_own_split:
        for number, name in enumerate(SPLITS):
            if split.shares[name] and number not in chosen:
                warnings.append(f"there are too few distinct samples for a {name} split.")
    elif loose := int((rows["split"] == splits.UNASSIGNED).sum()):
        warnings.append(
            f"{loose:,} samples are in none of the source's own splits, and were divided by ratio. "
            "If they are to be held out, put validation or test in their file's or folder's name."
        )
    if split.stratify and keeps_own_split:
        warnings.append("the source's own split is kept, and stratify does not change it.")
    elif split.stratify:
        warnings += _uneven_classes(keys[STRATUM], chosen)
    return warnings


def uneven_fields(counts: Counter[str], samples: int) -> None:
    if rare := [f"'{field}' ({count:,})" for field, count in counts.items() if count < samples]:
        UNEVEN_FIELDS.report(
            f"only some of the {samples:,} samples have the fields {abridged(rare, 6)}."
        )
