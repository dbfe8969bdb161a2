"""Files that a finished run has not seen, read as its own were. Nothing is fitted to them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from everyrank.data.shards import codec
from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources import review, sharding, splits
from everyrank.data.sources.base import Item, Origin, Rejected, reader_of
from everyrank.data.sources.causes import abridged, by_cause
from everyrank.data.sources.labels import NO_LABEL
from everyrank.data.sources.settings import SPLITS, DatasetKind
from everyrank.data.sources.spool import Spool
from everyrank.utils.errors import BadFile, DataError, suggest
from everyrank.utils.storage import Record

ALL = "all"


@dataclass(frozen=True)
class NewData:
    samples: ShardDataset
    origins: list[Origin]
    """Where each sample is in the source."""
    warnings: list[str]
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
    origins: list[Origin] = []
    with (scratch / "frames").open("w+b") as frames:
        source, files = sharding.open_source(reader, scratch / "unpacked")
        passed_over = review.passed_over(files, source.files_read)
        source.items = _noting_origins(source.items, origins)
        spool = Spool(source, frames, Path(dataset.source).name, reader.cores)
        if dataset.on_bad_file == "fail":
            sharding.refuse_rejected(dataset, spool.rejected)
        sharding.check_count(dataset, len(spool.rows), passed_over)
        wanted, split = _wanted(dataset, spool.rows, split)
        changes = [reader.fitted_before(trained_on["info"])]
        if labelled:
            labels = spool.rows["label"][wanted]
            changes.append(_relabelling(dataset, source.info, trained_on["info"], labels))
        chosen = np.where(wanted, SPLITS.index("test"), splits.UNASSIGNED)
        sharding.write_splits(dataset, spool, chosen, _in_turn(changes), scratch)
    left_out = [f"left out {cause}" for cause in by_cause(spool.rejected)]
    warnings = [*passed_over, *left_out, *reader.warnings, *reader.warnings_of_fit()]
    used, others = int(wanted.sum()), int((~wanted).sum())
    tally = f"{used + others + len(spool.rejected):,} found = {used:,} used"
    tally += f" + {others:,} outside the {split} split" if others else ""
    tally += f" + {len(spool.rejected):,} rejected"
    places = _without_idle_columns(origins)
    kept = [places[key] for key in np.flatnonzero(wanted)]
    return NewData(ShardDataset(scratch / "test"), kept, warnings, tally)


def _noting_origins(
    items: Iterable[Item | Rejected], origins: list[Origin]
) -> Iterator[Item | Rejected]:
    """Note one origin for each sample that the spool will take."""
    seen = Counter[str | None]()
    for item in items:
        if isinstance(item, Rejected):
            seen[None] += 1
            yield item
            continue
        file = item.fields.get("source")
        file = file if isinstance(file, str) else None
        seen[file] += 1
        try:
            codec.encode(0, item.fields)
        except BadFile as error:
            yield Rejected(file or f"row {seen[file]}", str(error))
            continue
        origins.append(item.origin or Origin(file, seen[file], is_whole_file=bool(file)))
        yield item


def _without_idle_columns(origins: list[Origin]) -> list[Origin]:
    """Files of one sample each need no row, and the rows of one file need no file."""
    if all(origin.is_whole_file and origin.row == 1 for origin in origins):
        return [replace(origin, row=None) for origin in origins]
    if len({origin.file for origin in origins}) == 1:
        return [replace(origin, file=None) for origin in origins]
    return origins


def _wanted(dataset: DatasetKind, rows: np.ndarray, split: str | None) -> tuple[np.ndarray, str]:
    if split is None:
        own = set(rows["split"].tolist()) if splits.has_named_splits(rows["split"]) else set()
        split = next((name for name in ("test", "validation") if SPLITS.index(name) in own), ALL)
    if split == ALL:
        return np.ones(len(rows), bool), split
    wanted = rows["split"] == SPLITS.index(split)
    if not wanted.all():  # A lone test.csv is the test split, and is not divided again.
        wanted = sharding.choose_splits(dataset, rows) == SPLITS.index(split)
    if not wanted.any():
        raise DataError(f"{dataset.source}: has no sample in a {split} split. Choose another.")
    return wanted, split


def _relabelling(
    dataset: DatasetKind, found: Record, trained: Record, labels: np.ndarray
) -> Callable[[Sample], Sample] | None:
    """Return the change that numbers the classes as the run does, if that differs."""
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


def _in_turn(changes: list[Callable[[Sample], Sample] | None]) -> Callable[[Sample], Sample] | None:
    def change_all(sample: Sample) -> Sample:
        for change in filter(None, changes):
            sample = change(sample)
        return sample

    return change_all if any(changes) else None
