"""One dataset of a study, from its source to its shards."""

import os
import struct
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np

from everyrank.errors import DataError, bullets
from everyrank.progress import Progress, say, warn
from everyrank.shards import codec
from everyrank.shards.manifest import DATASET, MANIFEST, Manifest, differences, recorded_shards
from everyrank.shards.reader import ShardDataset
from everyrank.shards.writer import compressor, write_split
from everyrank.shards.zstd import size_and_xxh128
from everyrank.sources import archives, splits
from everyrank.sources.base import Item, Reader, Rejected, Source, reader_of
from everyrank.sources.listing import only_shards, source_files
from everyrank.sources.origins import Bundled, Download
from everyrank.sources.settings import SPLITS, DatasetKind
from everyrank.storage import Record, digest_of, replacing_folder, scratch_folder, write_record

_SPOOL_ROW = struct.Struct("<QQQQB")
_SPOOL_DTYPE = np.dtype(
    [("offset", "<u8"), ("size", "<u8"), ("length", "<u8"), ("identity", "<u8"), ("split", "u1")]
)


def write_dataset(dataset: DatasetKind, folder: Path, digest: str = "") -> Record:
    """Shard a source into `folder`. What is there stays until its replacement is complete."""
    # A lone manifest is what an audit of existing shards leaves, before `repack` is turned on.
    if not (folder / DATASET).exists() and any(p.name != MANIFEST for p in folder.glob("*")):
        raise DataError(f"{folder}: holds files that everyrank did not write. Move them away.")
    _compare_with_audit(dataset, folder / MANIFEST)
    reader = reader_of(dataset)
    with (
        scratch_folder(folder.with_name(f".{folder.name}.scratch")) as scratch,
        (scratch / "frames").open("w+b") as spool,
        replacing_folder(folder) as fresh,
    ):
        source = _open_source(reader, scratch / "unpacked")
        rejected = _spool(source, spool, scratch / "rows", folder.name)
        refuse_rejected(dataset, rejected)
        rows = np.fromfile(scratch / "rows", _SPOOL_DTYPE)
        check_count(dataset, len(rows))
        manifests = _write_splits(dataset, rows, spool, fresh)
        info = source.info | reader.describe_training(ShardDataset(fresh / "train"))
        fingerprints = {split: manifest.fingerprint for split, manifest in manifests.items()}
        record = {
            "digest": digest,
            "settings": dataset.model_dump(mode="json"),
            "fingerprint": digest_of([fingerprints, info]),
            "found": len(rows) + len(rejected),
            "splits": {split: manifest.samples for split, manifest in manifests.items()},
            "info": info,
            "encodings": _other_encodings(reader, scratch / "unpacked"),
            "rejected": [asdict(entry) for entry in rejected],
        }
        write_record(fresh / DATASET, "dataset", record)
    parts = " + ".join(f"{manifest.samples:,} {split}" for split, manifest in manifests.items())
    say(f"{folder.name}: {record['found']:,} found = {parts} + {len(rejected):,} rejected")
    return record


def _other_encodings(reader: Reader, unpacked: Path) -> dict[str, str]:
    """Print and return the encodings of the text files that were not UTF-8."""
    found = {
        os.fspath(path.relative_to(unpacked) if path.is_relative_to(unpacked) else path): encoding
        for path, encoding in reader.texts.other_encodings.items()
    }
    for encoding in sorted(set(found.values())):
        files = [file for file in found if found[file] == encoding]
        others = f" and {len(files) - 1:,} more" if files[1:] else ""
        say(f"{files[0]}{others}: read as {encoding}; the dataset's encoding: sets another")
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
            f"{dataset.source}: {len(rejected)} could not be read:"
            f"{bullets(f'{entry.file}: {entry.reason}' for entry in rejected)}\n"
            "Mend or remove them, or add 'on_bad_file: skip' to the dataset to leave them out."
        )
    for entry in rejected:
        warn(f"left out {entry.file}: {entry.reason}")


def check_count(dataset: DatasetKind, samples: int) -> None:
    if samples == 0:
        raise DataError(f"{dataset.source}: holds no usable {dataset.kind}. Check source and kind.")
    if dataset.expect_samples not in (None, samples):
        raise DataError(
            f"{dataset.source}: has {samples:,} samples, and expect_samples is "
            f"{dataset.expect_samples:,}. Look for lost or added files, or correct the setting."
        )


def _open_source(reader: Reader, unpacked: Path) -> Source:
    dataset, origin = reader.dataset, reader.dataset.origin
    if isinstance(origin, Bundled):
        return reader.open_bundled()
    if isinstance(origin, Download):
        from everyrank.sources.downloads import fetch

        folder = fetch(dataset)
        files = {name: folder / name for name in origin.files}
    else:
        files = source_files(origin)
    paths = list(files.values())
    if len(paths) == 1 and archives.is_archive(paths[0]) and not only_shards(files):
        unpacked.mkdir()
        archives.unpack(paths[0], unpacked, dataset.limits)
        files = source_files(unpacked)
    return reader.open_files(files)


def _spool(source: Source, frames: BinaryIO, rows_path: Path, label: str) -> list[Rejected]:
    """Compress every sample to disk first: the splits depend on how many turn out readable."""
    rejected, key, compress = [], 0, compressor().compress
    progress = Progress(f"shard {label}", source.count, "sample")
    with rows_path.open("wb") as rows:
        for item in source.items:
            progress.advance()
            if not isinstance(item, Item):
                rejected.append(item)
                continue
            frame = compress(codec.encode(key, item.fields))
            identity = int(item.identity[:16], 16) if item.identity else key
            split = SPLITS.index(item.split) if item.split else splits.UNASSIGNED
            rows.write(_SPOOL_ROW.pack(frames.tell(), len(frame), item.length, identity, split))
            frames.write(frame)
            key += 1
    frames.flush()
    return rejected


def _write_splits(
    dataset: DatasetKind, rows: np.ndarray, spool: BinaryIO, folder: Path
) -> dict[str, Manifest]:
    def frames(keys: np.ndarray, split: str) -> Iterator[tuple[int, int, bytes]]:
        progress = Progress(f"write {split}", len(keys), "sample")
        for key in map(int, keys):
            offset, size, length, *_ = rows.item(key)
            progress.advance()
            yield key, length, os.pread(spool.fileno(), size, offset)

    own_split = splits.has_own_split(rows["split"])
    if own_split:
        say(f"{dataset.source}: keeping the source's own split")
    chosen = splits.assign(rows["split"], rows["identity"], dataset.split)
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
        elif dataset.split.shares[split] and not own_split:
            warn(f"{dataset.source}: has too few distinct samples for a {split} split")
    return manifests
