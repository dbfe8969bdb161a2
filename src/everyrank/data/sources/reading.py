"""Reads a source and accounts for every sample, for sharding and for a finished run alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from everyrank.data.shards.manifest import Manifest
from everyrank.data.shards.writer import write_split
from everyrank.data.sources import archives, review, splits
from everyrank.data.sources.base import Reader, Source
from everyrank.data.sources.causes import by_cause
from everyrank.data.sources.listing import only_shards, source_files
from everyrank.data.sources.settings import Bundled, DatasetKind, Download
from everyrank.data.sources.split_checks import check_split
from everyrank.data.sources.split_keys import keys_of
from everyrank.data.sources.spool import Spool, Transform
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record

UNPACKED = "unpacked"


@dataclass(frozen=True)
class Reading:
    """A source that has been read to its end."""

    dataset: DatasetKind
    spool: Spool
    info: Record
    passed_over: list[str]
    """Warnings about files that were not used."""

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
        return write_split(
            folder, frames, len(keys), dataset.shard_samples, dataset.shard_mb * 2**20
        )


@contextmanager
def read_source(
    reader: Reader, scratch: Path, name: str, will_divide: bool = True
) -> Iterator[Reading]:
    """The samples lie in `scratch` for as long as the block lasts."""
    dataset = reader.dataset
    with (scratch / "frames").open("w+b") as frames:
        source, files = _open_source(reader, scratch / UNPACKED)
        passed_over = review.passed_over(files, source.files_read)
        split_keys = partial(keys_of, split=dataset.split, needed=will_divide)
        spool = Spool(source, split_keys, frames, name, reader.cores)
        reading = Reading(dataset, spool, source.info, passed_over)
        _check_counts(reading)
        yield reading


def _open_source(reader: Reader, unpacked: Path) -> tuple[Source, dict[str, Path]]:
    dataset, origin = reader.dataset, reader.dataset.origin
    if isinstance(origin, Bundled):
        return reader.open_bundled(), {}
    if isinstance(origin, Download):
        from everyrank.data.sources.downloads import fetch

        folder = fetch(dataset)
        files = {name: folder / name for name in origin.files}
    else:
        files = source_files(origin)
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
