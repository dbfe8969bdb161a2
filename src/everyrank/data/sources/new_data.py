"""Files that a finished run has not seen, read as its own were. Nothing is fitted to them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources import splits
from everyrank.data.sources.base import reader_of
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.labels import NO_LABEL
from everyrank.data.sources.reading import ReadResult, read_source
from everyrank.data.sources.sample_buffer import Transform
from everyrank.data.sources.settings import ALL, SPLITS, DatasetKind
from everyrank.utils.errors import DataError, suggest
from everyrank.utils.storage import Record


@dataclass(frozen=True)
class NewData:
    samples: ShardDataset
    origins: list[Record]
    """Each sample's `file` and `row` in the source."""
    cells: list[Mapping[str, str]]
    """Each sample's values in the columns that the model does not read."""
    tally: str
    """Accounts for every sample that was found."""


def read_new_data(
    dataset: DatasetKind, trained_on: Record, scratch: Path, labelled: bool, split: str | None
) -> NewData:
    """Write the samples into an empty folder, given the record of the run's own dataset.

    `split` is `all` or a split's name. None means the source's own test split, or else all.
    """
    if isinstance(dataset.origin, Path) and not dataset.origin.exists():
        raise DataError(f"{dataset.origin.absolute()} does not exist. Correct the path.")
    reader = reader_of(dataset)
    reader.trained_on, reader.needs_labels = trained_on, labelled
    with read_source(reader, scratch, Path(dataset.source).name, split in SPLITS) as reading:
        buffer = reading.buffer
        keys, split = _wanted(reading, split, trained_on)
        transforms = [reader.fitted_before(trained_on["info"])]
        if labelled:
            labels = buffer.rows["label"][keys]
            transforms.append(_relabelling(dataset, reading.info, trained_on["info"], labels))
        reading.write(scratch / "test", keys, _in_turn(transforms))
        if labelled:
            reading.splitter.hashes.write(scratch)
        reading.report_on(reader)
        reading.report_skipped()
    tally = f"{reading.found:,} found = {len(keys):,} used"
    if others := len(buffer.rows) - len(keys):
        tally += f" + {others:,} outside the {split} split"
    return NewData(
        ShardDataset(scratch / "test"),
        buffer.origins.columns(keys.tolist()),
        [buffer.cells.get(key, {}) for key in keys.tolist()],
        f"{tally} + {len(buffer.rejected):,} rejected",
    )


def _wanted(reading: ReadResult, split: str | None, trained_on: Record) -> tuple[np.ndarray, str]:
    """Return the keys of a split's samples, and its name."""
    dataset, chosen, fold = reading.dataset, reading.buffer.rows["split"], trained_on.get("fold")
    if split is None:
        own = set(chosen.tolist()) if splits.has_named_splits(chosen) else set()
        split = next((name for name in ("test", "validation") if SPLITS.index(name) in own), ALL)
    # A lone test.csv is the test split, and is not divided again.
    elif split != ALL and (chosen != SPLITS.index(split)).any():
        if dataset.split.folds and not (fold and fold <= dataset.split.folds):
            raise DataError(
                f"{dataset.source}: has {dataset.split.folds} folds, and the run is of none of "
                "them. Remove its split.folds, or score all of it."
            )
        chosen = reading.divide()[fold - 1 if fold and dataset.split.folds else 0]
        if trained_on.get(
            "tests_on_validation" if splits.VALIDATION in chosen else "has_cut_validation"
        ):
            cut = reading.splitter.for_choosing(chosen, "class_counts" in trained_on)
            chosen = chosen if cut is None else cut
    keys = np.arange(len(chosen)) if split == ALL else np.flatnonzero(chosen == SPLITS.index(split))
    if not len(keys):
        raise DataError(f"{dataset.source}: has no sample in a {split} split. Choose another.")
    return keys, split


def _relabelling(
    dataset: DatasetKind, found: Record, trained: Record, labels: np.ndarray
) -> Transform | None:
    """Return the transform that numbers the classes as the run does, if that differs."""
    here, known = (list(map(str, info.get("classes") or ())) for info in (found, trained))
    if not (here and known) or here == known[: len(here)]:
        return None
    counts = Counter(here[label] for label in labels.tolist() if NO_LABEL < label < len(here))
    if unknown := [name for name in counts if name not in known]:
        raise DataError(
            f"{dataset.source}: {sum(counts[name] for name in unknown):,} samples are of classes "
            f"that the run does not have: {abridged(map(repr, unknown), 5)}. Rename or remove "
            f"them; for {unknown[0]!r}: {suggest(unknown[0], known[:100])}"
        )
    places = {here.index(name): known.index(name) for name in counts}
    if places and all(old == new for old, new in places.items()):
        return None

    def relabel(sample: Sample) -> Sample:
        label = sample.get("label")
        if not isinstance(label, int | np.integer) or label not in places:
            raise DataError(
                f"{dataset.source}: its classes are {abridged(here, 10)}, and the run's are "
                f"{abridged(known, 10)}. List them alike, or give each sample's class as an "
                "integer in a field called label, so that it can be renumbered."
            )
        return sample | {"label": type(label)(places[int(label)])}

    return relabel


def _in_turn(transforms: list[Transform | None]) -> Transform | None:
    def transform_all(sample: Sample) -> Sample:
        for transform in filter(None, transforms):
            sample = transform(sample)
        return sample

    return transform_all if any(transforms) else None
