"""One dataset of a study, from its source to its shards."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from everyrank.data.shards import codec
from everyrank.data.shards.manifest import DATASET, MANIFEST, Manifest, differences, recorded_shards
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.shards.writer import compressor, write_split
from everyrank.data.shards.zstd import size_and_xxh128
from everyrank.data.sources import archives, labels, review, splits
from everyrank.data.sources.base import Reader, Rejected, Source, reader_of
from everyrank.data.sources.causes import by_cause
from everyrank.data.sources.listing import only_shards, source_files
from everyrank.data.sources.settings import SPLITS, Bundled, DatasetKind, Download
from everyrank.data.sources.spool import Spool
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.progress import Progress, echo, warn
from everyrank.utils.storage import (
    Record,
    digest_of,
    replacing_folder,
    scratch_folder,
    write_record,
)


def write_dataset(dataset: DatasetKind, folder: Path, digest: str = "", cores: int = 1) -> Record:
    """Shard a source into `folder`. What is there stays until its replacement is complete."""
    # A lone manifest is what an audit of existing shards leaves, before `repack` is turned on.
    if not (folder / DATASET).exists() and any(p.name != MANIFEST for p in folder.glob("*")):
        raise DataError(f"{folder}: holds files that everyrank did not write. Move them away.")
    _compare_with_audit(dataset, folder / MANIFEST)
    reader = reader_of(dataset)
    reader.cores = cores
    with (
        scratch_folder(folder.with_name(f".{folder.name}.scratch")) as scratch,
        (scratch / "frames").open("w+b") as frames,
        replacing_folder(folder) as fresh,
    ):
        source, files = open_source(reader, scratch / "unpacked")
        passed_over = review.passed_over(files, source.files_read)
        spool = Spool(source, frames, folder.name, cores)
        refuse_rejected(dataset, spool.rejected)
        check_count(dataset, len(spool.rows), passed_over)
        chosen = choose_splits(dataset, spool.rows)
        train = np.flatnonzero(chosen == SPLITS.index("train"))
        change = reader.fit_to_training(spool.sample(int(key)) for key in train)
        manifests = write_splits(dataset, spool, chosen, change, fresh)
        info = source.info | reader.describe_training(ShardDataset(fresh / "train"))
        fingerprints = {split: manifest.fingerprint for split, manifest in manifests.items()}
        counts = labels.class_counts(info.get("classes"), spool.rows["label"], chosen)
        label_problems = labels.problems(counts)
        warnings = [*passed_over, *reader.warnings, *label_problems]
        warnings += review.of_splits(dataset, spool.rows, chosen)
        warnings += review.uneven_fields(spool.field_counts, len(spool.rows))
        record = {
            "digest": digest,
            "settings": dataset.model_dump(mode="json"),
            "fingerprint": digest_of([fingerprints, info]),
            "found": len(spool.rows) + len(spool.rejected),
            "splits": {split: manifest.samples for split, manifest in manifests.items()},
            "info": info,
            **({"class_counts": counts, "label_problems": label_problems} if counts else {}),
            **reader.facts,
            "warnings": warnings,
            "encodings": _other_encodings(reader, scratch / "unpacked"),
            "rejected": [entry.as_record() for entry in spool.rejected],
        }
        write_record(fresh / DATASET, "dataset", record)
    _announce(folder.name, record)
    return record


def _announce(name: str, record: Record) -> None:
    if "class_counts" in record:
        echo(f"{name}: {labels.as_table(record['class_counts'])}")
    for warning in record["warnings"]:
        warn(f"{name}: {warning}")
    parts = " + ".join(f"{count:,} {split}" for split, count in record["splits"].items())
    echo(f"{name}: {record['found']:,} found = {parts} + {len(record['rejected']):,} rejected")


def _other_encodings(reader: Reader, unpacked: Path) -> dict[str, str]:
    """Print and return the encodings of the text files that were not UTF-8."""
    found = {
        os.fspath(path.relative_to(unpacked) if path.is_relative_to(unpacked) else path): encoding
        for path, encoding in reader.texts.other_encodings.items()
    }
    for encoding in sorted(set(found.values())):
        files = [file for file in found if found[file] == encoding]
        others = f" and {len(files) - 1:,} more" if files[1:] else ""
        echo(f"{files[0]}{others}: read as {encoding}; the dataset's encoding: sets another")
    return found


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


def refuse_rejected(dataset: DatasetKind, rejected: list[Rejected]) -> None:
    if rejected and dataset.on_bad_file == "fail":
        raise DataError(
            f"{dataset.source}: {len(rejected):,} could not be read:{bullets(by_cause(rejected))}\n"
            "Mend or remove them, or add 'on_bad_file: skip' to the dataset to leave them out."
        )
    for cause in by_cause(rejected):
        warn(f"left out {cause}")


def check_count(dataset: DatasetKind, samples: int, passed_over: list[str]) -> None:
    if samples == 0:
        raise DataError(
            f"{dataset.source}: holds no usable {dataset.kind}. Check source and kind."
            + bullets(passed_over)
        )
    if dataset.expect_samples not in (None, samples):
        raise DataError(
            f"{dataset.source}: has {samples:,} samples, and expect_samples is "
            f"{dataset.expect_samples:,}. Look for lost or added files, or correct the setting."
        )


def open_source(reader: Reader, unpacked: Path) -> tuple[Source, dict[str, Path]]:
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


def choose_splits(dataset: DatasetKind, rows: np.ndarray) -> np.ndarray:
    """Return each sample's place in `SPLITS`."""
    if splits.has_named_splits(rows["split"]):
        echo(f"{dataset.source}: keeping the source's own split")
    identities = rows["identity"]
    if dataset.split.keep_duplicates_together:
        identities = splits.joined(identities, rows["content"])
    return splits.assign(rows["split"], identities, dataset.split)


def write_splits(
    dataset: DatasetKind,
    spool: Spool,
    chosen: np.ndarray,
    change: Callable[[codec.Sample], codec.Sample] | None,
    folder: Path,
) -> dict[str, Manifest]:
    compress, lengths = compressor().compress, spool.rows["length"]

    def frames(keys: np.ndarray, split: str) -> Iterator[tuple[int, int, bytes]]:
        progress = Progress(f"write {split}", len(keys), "sample")
        for key in map(int, keys):
            progress.advance()
            if change:
                frame = compress(codec.encode(key, change(spool.sample(key))))
            else:
                frame = spool.frame(key)
            yield key, lengths.item(key), frame

    manifests = {}
    for number, split in enumerate(SPLITS):
        if len(keys := np.flatnonzero(chosen == number)):
            manifests[split] = write_split(
                folder / split,
                frames(keys, split),
                len(keys),
                dataset.shard_samples,
                dataset.shard_mb * 2**20,
            )
    return manifests
