"""One dataset of a study, from its source to its shards."""

from pathlib import Path

import numpy as np

from everyrank.data.shards.manifest import (
    DATASET,
    MANIFEST,
    differences,
    recorded_shards,
)
from everyrank.data.shards.zstd import size_and_xxh128
from everyrank.data.sources import labels
from everyrank.data.sources.base import Origin, reader_of
from everyrank.data.sources.parts import Part, finished_parts, parts_folder
from everyrank.data.sources.reading import read_part, read_source
from everyrank.data.sources.settings import ALL, DatasetKind
from everyrank.data.sources.split_writing import SplitWriter
from everyrank.data.sources.splits import TRAIN
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.findings import collecting
from everyrank.utils.progress import echo
from everyrank.utils.storage import (
    Record,
    remove_folder,
    replacing_folder,
    scratch_folder,
    write_record,
)


class _ReadAgain(Exception):
    """Holds the origins of the training samples."""


def write_dataset(dataset: DatasetKind, folder: Path, digest: str = "", cores: int = 1) -> Record:
    """Shard a source into `folder`. What is there stays until its replacement is complete.

    If jobs have read all of its parts, those are joined. The shards are the same.
    """
    # A lone manifest is what an audit of existing shards leaves, before `repack` is turned on.
    if not (folder / DATASET).exists() and any(p.name != MANIFEST for p in folder.glob("*")):
        raise DataError(f"{folder}: holds files that everyrank did not write. Move them away.")
    _compare_with_audit(dataset, folder / MANIFEST)
    try:
        record = _read_and_write(dataset, folder, digest, cores)
    except _ReadAgain as again:
        echo(f"{folder.name}: reading again, now that the training split is known")
        record = _read_and_write(dataset, folder, digest, cores, *again.args)
    remove_folder(parts_folder(folder))
    _announce(folder.name, record)
    return record


def _read_and_write(
    dataset: DatasetKind, folder: Path, digest: str, cores: int, training: set[str] | None = None
) -> Record:
    reader = reader_of(dataset)
    reader.cores, reader.training = cores, training
    with (
        scratch_folder(folder.with_name(f".{folder.name}.scratch")) as scratch,
        replacing_folder(folder) as fresh,
        collecting(folder.name, dataset.allow) as findings,
        read_source(reader, scratch, folder.name, parts=finished_parts(folder, digest)) as reading,
    ):
        assignments = reading.divide()
        if reader.must_read_again and training is None and not dataset.split.folds:
            rows, files = reading.buffer.origins.rows, reading.buffer.origins.files
            places = rows[assignments[0] == TRAIN].tolist()
            training = {str(Origin(files[n], row, is_whole_file=w)) for n, row, w in places}
            if reader.must_read_again(training):
                raise _ReadAgain(training)
        shared = {
            "digest": digest,
            "settings": dataset.model_dump(mode="json", exclude={"jobs"}),
            "found": reading.found,
            "has_own_split": reading.keeps_own_split,
            "rejected": [entry.as_record() for entry in reading.buffer.rejected],
        }
        writer = SplitWriter(reader, reading, shared)
        if dataset.split.folds:
            record = writer.write_folds(assignments, fresh)
        else:
            record = writer.write(assignments[0], fresh)
        if dataset.split.stratify and not reading.keeps_own_split:
            sizes = np.unique(reading.splitter.units, return_counts=True)[1]
            record["largest_unit"] = int(sizes.max())
        reading.report_skipped()
        record["findings"] = findings
        reading.buffer.origins.write(fresh)
        reading.splitter.hashes.write(fresh)
        write_record(fresh / DATASET, "dataset", record)
    return record


def write_part(dataset: DatasetKind, folder: Path, digest: str, part: Part, cores: int) -> None:
    """Read a part of a source, for the job that will write its shards into `folder`."""
    if not dataset.is_read_in_parts:
        raise DataError(f"{dataset.source}: only files of text are read in parts. Shard it whole.")
    reader, place = reader_of(dataset), part.folder(folder, digest)
    reader.cores, reader.part, name = cores, part, f"{folder.name}, part {part}"
    with (
        scratch_folder(place.with_name(f".{part}.scratch")) as scratch,
        replacing_folder(place) as fresh,
        collecting(name, dataset.allow),  # The job that joins the parts finds and stores the same.
    ):
        echo(f"{name}: {read_part(reader, scratch, fresh, name):,} found")


def _announce(name: str, record: Record) -> None:
    def parts(counts: dict[str, int]) -> str:
        return " + ".join(f"{count:,} {split}" for split, count in counts.items())

    if "class_counts" in record:
        echo(f"{name}: {labels.as_table(record['class_counts'])}")
    for fold, own in enumerate(record.get("folds", ()), 1):
        echo(f"{name}: fold {fold}: {parts(own['splits'])}")
    counts = {"in the folds" if k == ALL else k: n for k, n in record["splits"].items()}
    counts |= {"dropped": record["dropped"]} if record["dropped"] else {}
    counts["rejected"] = len(record["rejected"])
    echo(f"{name}: {record['found']:,} found = {parts(counts)}")


def _compare_with_audit(dataset: DatasetKind, manifest: Path) -> None:
    if not (held := recorded_shards(manifest)):
        return
    shards = dataset.existing_shards().items()
    found = {name: size_and_xxh128(path) for name, path in shards if path.exists()}
    if faults := differences(held, found):
        raise DataError(
            f"{dataset.source}: has changed since its audit:"
            f"{bullets(f'{name}: {fault}' for name, fault in faults.items())}\n"
            f"Restore what is named from a copy. If the change is intended, delete {manifest}."
        )
