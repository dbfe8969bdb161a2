"""Reads a source and accounts for every sample, for sharding and for a finished run alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from everyrank.core.order import first_of_permutation
from everyrank.data.shards.codec import GROUP
from everyrank.data.shards.manifest import Manifest
from everyrank.data.shards.writer import write_split
from everyrank.data.sources import archives, review, splits
from everyrank.data.sources.base import Reader, Source
from everyrank.data.sources.causes import by_cause
from everyrank.data.sources.duplicates import SampleHashes, are_copies, chance_of_equal, repeats_in
from everyrank.data.sources.listing import only_shards, source_files
from everyrank.data.sources.parts import Part
from everyrank.data.sources.sample_buffer import FRAMES, SampleBuffer, Transform
from everyrank.data.sources.settings import Bundled, DatasetKind
from everyrank.data.sources.split_checks import check_split
from everyrank.data.sources.split_keys import keys_of
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.findings.reading import NOT_SAMPLES
from everyrank.utils.findings.splits import PASSED_OVER, SKIPPED
from everyrank.utils.findings.training import OTHER
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, read_record, sha256_of, write_record

UNPACKED = "unpacked"
_PART = "part.json"
_ROWS_TO_JUDGE_CHANCE_BY, _MOST_CLASSES_TO_JUDGE = 2000, 20


@dataclass(frozen=True)
class ReadResult:
    """A source that has been read to its end."""

    dataset: DatasetKind
    buffer: SampleBuffer
    info: Record
    passed_over: list[str]
    """A sentence about the files that were not used, if there are any."""

    @property
    def found(self) -> int:
        return len(self.buffer.rows) + len(self.buffer.rejected)

    @property
    def left_out(self) -> list[str]:
        return [f"left out {cause}" for cause in by_cause(self.buffer.rejected)]

    def report_on(self, reader: Reader) -> None:
        """Report unused files, and what a user's reader warns of once its transform has run."""
        for line in self.passed_over:
            PASSED_OVER.report(line)
        for line in (*reader.warnings, *reader.warnings_of_fit()):
            OTHER.report(line)

    def report_skipped(self) -> None:
        for code, fails in ((SKIPPED, True), (NOT_SAMPLES, False)):
            for cause in by_cause([r for r in self.buffer.rejected if r.fails == fails]):
                code.report(f"left out {cause}")

    def _chance_among(self, places: np.ndarray) -> float:
        some = places[first_of_permutation(len(places), _ROWS_TO_JUDGE_CHANCE_BY, "chance")]
        return chance_of_equal(map(self.buffer.sample, some.tolist()))

    def _has_oversampled_class(self) -> bool:
        """Among all coarse rows, the copies in one class would pass for chance."""
        rows = self.buffer.rows
        labels = np.where(
            np.isin(rows["split"], (splits.VALIDATION, splits.TEST)), -1, rows["label"]
        )
        classes = np.unique(labels[labels >= 0]).tolist()
        members = (np.flatnonzero(labels == label) for label in classes)
        return 1 < len(classes) <= _MOST_CLASSES_TO_JUDGE and any(
            (repeats := repeats_in(rows["content"][own]))
            and (chance := self._chance_among(own))
            and are_copies(repeats, len(own), chance)
            for own in members
        )

    @cached_property
    def splitter(self) -> splits.Splitter:
        buffer, keys = self.buffer, self.buffer.split_keys
        chance = self._chance_among(np.arange(len(buffer.rows)))
        groups = keys.get(GROUP, ()) if len(keys.get(GROUP, ())) == len(buffer.rows) else ()
        hashes = SampleHashes.of(buffer.rows, buffer.origins.rows, splits.groups_of(groups), chance)
        is_oversampled = bool(chance) and self._has_oversampled_class()
        return splits.Splitter(buffer.rows, keys, hashes, self.dataset.split, is_oversampled)

    @property
    def keeps_own_split(self) -> bool:
        return self.splitter.has_own_split and not self.dataset.split.folds

    def divide(self) -> list[splits.Assignment]:
        """Return each fold's assignment of the samples to splits, or else the only one."""
        dataset = self.dataset
        try:
            assignments = self.splitter.assign()
            checks = check_split(dataset.split, self.buffer.split_keys, assignments)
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
        frames, dataset = self.buffer.frames(keys, transform, folder.name), self.dataset
        lengths, shard_bytes = self.buffer.rows["length"][keys], dataset.shard_mb * 2**20
        return write_split(folder, keys, lengths, frames, dataset.shard_samples, shard_bytes)


@contextmanager
def read_source(
    reader: Reader, scratch: Path, name: str, will_divide: bool = True, parts: Sequence[Path] = ()
) -> Iterator[ReadResult]:
    """The samples lie in `scratch` for as long as the block lasts.

    `parts` are the folders of `read_part`, in order. No sample is then read from the source.
    """
    with (scratch / FRAMES).open("w+b") as frames:
        buffer = SampleBuffer(frames, reader.cores)
        for folder in parts:
            record = _checked_part(folder)
            buffer.append(folder, record, f"{name}, part {folder.name}")
            for topic, names in record["seen"].items():
                reader.seen[topic].update(names)
            reader.part = Part(0, len(parts))
        reading = _read(reader, buffer, scratch, name, will_divide)
        _check_counts(reading)
        yield reading


def read_part(reader: Reader, scratch: Path, folder: Path, name: str) -> int:
    """Read `reader.part` into an empty folder, and return how many samples were found."""
    with (folder / FRAMES).open("w+b") as frames:
        reading = _read(reader, SampleBuffer(frames, reader.cores), scratch, name, will_divide=True)
    record = reading.buffer.save(folder)
    record |= {"seen": reader.seen, "sha256": _checksums(folder)}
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


def _read(
    reader: Reader, buffer: SampleBuffer, scratch: Path, name: str, will_divide: bool
) -> ReadResult:
    dataset, unpacked = reader.dataset, scratch / UNPACKED
    reader.scratch = scratch
    source, files = _open_source(reader, unpacked)
    passed_over = review.passed_over(files, source.files_read)
    buffer.read(source, partial(keys_of, split=dataset.split, needed=will_divide), name)
    buffer.finish()
    return ReadResult(dataset, buffer, source.info, passed_over)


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


def _check_counts(reading: ReadResult) -> None:
    dataset, rejected, samples = reading.dataset, reading.buffer.rejected, len(reading.buffer.rows)
    rejected = [entry for entry in rejected if entry.fails]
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
