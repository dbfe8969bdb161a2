"""Warnings about a dataset of any kind: unused files, leaks between splits, uneven fields."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

import numpy as np

from everyrank.data.sources import splits
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.settings import SPLITS, DatasetKind

_MOST_EXTENSIONS = 10


def passed_over(files: Iterable[str], read: Collection[str] | None) -> list[str]:
    if read is None:
        return []
    by_extension: dict[str, list[str]] = defaultdict(list)
    for name in sorted(set(files) - set(read)):
        by_extension[PurePosixPath(name).suffix.lower() or "without an extension"].append(name)
    groups = sorted(by_extension.items(), key=lambda group: -len(group[1]))
    parts = [f"{len(names):,} {extension} ({abridged(names, 1)})" for extension, names in groups]
    return [f"files that were passed over: {abridged(parts, _MOST_EXTENSIONS)}."] if parts else []


def _overlaps(rows: np.ndarray, chosen: np.ndarray, own_split: bool) -> Iterable[str]:
    train = chosen == SPLITS.index("train")
    known = np.isin(rows["content"], rows["content"][train])
    known |= np.isin(rows["identity"], rows["identity"][train])
    fix = (
        "The source's own split puts them there."
        if own_split
        else "Add  split: {keep_duplicates_together: true}  to keep them on one side."
    )
    for number, split in list(enumerate(SPLITS))[1:]:
        if count := int(known[chosen == number].sum()):
            total = int((chosen == number).sum())
            yield f"{count:,} of {total:,} {split} samples also occur in training. {fix}"


def of_splits(dataset: DatasetKind, rows: np.ndarray, chosen: np.ndarray) -> list[str]:
    own_split = splits.has_named_splits(rows["split"])
    warnings = list(_overlaps(rows, chosen, own_split))
    if not own_split:
        for number, split in enumerate(SPLITS):
            if dataset.split.shares[split] and number not in chosen:
                warnings.append(f"there are too few distinct samples for a {split} split.")
    elif loose := int((rows["split"] == splits.UNASSIGNED).sum()):
        warnings.append(
            f"{loose:,} samples are in none of the source's own splits, and were divided by ratio. "
            "If they are to be held out, put validation or test in their file's or folder's name."
        )
    return warnings


def uneven_fields(counts: Counter[str], samples: int) -> list[str]:
    rare = [f"'{field}' ({count:,})" for field, count in counts.items() if count < samples]
    if not rare:
        return []
    return [f"only some of the {samples:,} samples have the fields {abridged(rare, 6)}."]
