"""Reads a source and accounts for every sample, for sharding and for a finished run alike."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from everyrank.data.shards.manifest import Manifest
from everyrank.data.shards.writer import write_split
from everyrank.data.sources import archives, review, splits
from everyrank.data.sources.base import Reader, Source
from everyrank.data.sources.causes import by_cause
from everyrank.data.sources.listing import only_shards, source_files
from everyrank.data.sources.parts import Part
from everyrank.data.sources.settings import Bundled, DatasetKind
from everyrank.data.sources.split_checks import check_split
from everyrank.data.sources.split_keys import keys_of
from everyrank.data.sources.spool import FRAMES, Spool, Transform
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, read_record, sha256_of, write_record

UNPACKED = "unpacked"
_PART = "part.json"


@dataclass(frozen=True)
class Reading:
    """A source that has been read to its end."""

    dataset: DatasetKind
    spool: Spool
    info: Record
    passed_over: list[str]
    """Warnings about files that were not used."""
    encodings: dict[str, str]
    """Of the text files that were not UTF-8."""

    @property
    def found(self) -> int:
        return len(self.spool.rows) + len(self.spool.rejected)

    @property
    def left_out(self) -> list[str]:
        return [f"left out {cause}" for cause in by_cause(self.spool.rejected)]

    @property
    def keeps_own_split(self) -> bool:
        return not self.dataset.split.folds and splits.has_named_splits(self.spool.rows["split"])

    def divide(self) -> list[splits.Assignment]:
        """Return each fold's assignment of the samples to splits, or else the only one."""
        dataset, spool = self.dataset, self.spool
        try:
            assignments = splits.assign(spool.rows, spool.split_keys, dataset.split)
            checks = check_split(dataset.split, spool.split_keys, assignments, None)
        except DataError as error:
            raise DataError(f"{dataset.source}: {error}") from error
        if self.keeps_own_split:
            echo(f"{dataset.source}: keeping the source's own split")
            if faults := [check["detail"] for check in checks if not check["passed"]]:
                raise DataError(
                    f"{dataset.source}: its own split is not what split: asks for:{bullets(faults)}"
                    "\nMend it, or take the splits' names off its files and folders."
                )
        return assignments

    def write(self, folder: Path, keys: np.ndarray, transform: Transform | None) -> Manifest:
        frames, dataset = self.spool.frames(keys, transform, folder.name), self.dataset
        lengths, shard_bytes = self.spool.rows["length"][keys], dataset.shard_mb * 2**20
        return write_split(folder, keys, lengths, frames, dataset.shard_samples, shard_bytes)


@contextmanager
def read_source(
    reader: Reader, scratch: Path, name: str, will_divide: bool = True, parts: Sequence[Path] = ()
) -> Iterator[Reading]:
    """The samples lie in `scratch` for as long as the block lasts.

    `parts` are the folders of `read_part`, in order. No sample is then read from the source.
    """
    with (scratch / FRAMES).open("w+b") as frames:
        spool, encodings = Spool(frames, reader.cores), dict[str, str]()
        for folder in parts:
            record = _checked_part(folder)
            spool.append(folder, record, f"{name}, part {folder.name}")
            encodings |= record["encodings"]
            for topic, names in record["noticed"].items():
                reader.noticed[topic] |= names
            reader.part = Part(0, len(parts))
        reading = _read(reader, spool, scratch, name, will_divide)
        _check_counts(reading)
        yield replace(reading, encodings=encodings | reading.encodings)


def read_part(reader: Reader, scratch: Path, folder: Path, name: str) -> int:
    """Read `reader.part` into an empty folder, and return how many samples were found."""
    with (folder / FRAMES).open("w+b") as frames:
        reading = _read(reader, Spool(frames, reader.cores), scratch, name, will_divide=True)
    record = reading.spool.save(folder) | {"encodings": reading.encodings}
    record |= {"noticed": reader.noticed, "sha256": _checksums(folder)}
    write_record(folder / _PART, "part", record)
    return reading.found


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: sha256_of(path) for path in folder.iterdir() if path.name != _PART}


def _checked_part(folder: Path) -> Record:
    record = read_record(folder / _PART, "part")
    if record["sha256"] != _checksums(folder):
        raise DataError(
            f"{folder}: has changed since its job wrote it. Delete it, and run the pipeline again."
        )
    return record


def _read(reader: Reader, spool: Spool, scratch: Path, name: str, will_divide: bool) -> Reading:
    dataset, unpacked = reader.dataset, scratch / UNPACKED
    reader.scratch = scratch
    source, files = _open_source(reader, unpacked)
    passed_over = review.passed_over(files, source.files_read)
    spool.read(source, partial(keys_of, split=dataset.split, needed=will_divide), name)
    spool.finish()
    encodings = {
        os.fspath(path.relative_to(unpacked) if path.is_relative_to(unpacked) else path): encoding
        for path, encoding in reader.texts.other_encodings.items()
    }
    return Reading(dataset, spool, source.info, passed_over, encodings)


def _open_source(reader: Reader, unpacked: Path) -> tuple[Source, dict[str, Path]]:
    dataset, origin = reader.dataset, reader.dataset.origin
    if isinstance(origin, Bundled):
        return reader.open_bundled(), {}
    if isinstance(origin, Path):
        files = source_files(origin)
    else:
        from everyrank.data.sources.downloads import fetched_files

        files = fetched_files(dataset)
    paths = list(files.values())
    is_archive = len(paths) == 1 and archives.is_archive(paths[0]) and not only_shards(files)
    if is_archive and reader.unpacks_archives:
        unpacked.mkdir()
        archives.unpack(paths[0], unpacked, dataset.limits, dataset.encoding)
        files = source_files(unpacked)
    return reader.open_files(files), files


def _check_counts(reading: Reading) -> None:
    dataset, rejected, samples = reading.dataset, reading.spool.rejected, len(reading.spool.rows)
    if rejected and dataset.on_bad_file == "fail":
        raise DataError(
            f"{dataset.source}: {len(rejected):,} could not be read:{bullets(by_cause(rejected))}\n"
            "Mend or remove them, or add 'on_bad_file: skip' to the dataset to leave them out."
        )
    if samples == 0:
        raise DataError(
            f"{dataset.source}: holds no usable {dataset.kind}. Check source and kind."
            + bullets([*reading.passed_over, *reading.left_out])
        )
    if dataset.expect_samples not in (None, samples):
        raise DataError(
            f"{dataset.source}: has {samples:,} samples, and expect_samples is "
            f"{dataset.expect_samples:,}. Look for lost or added files, or correct the setting."
        )
