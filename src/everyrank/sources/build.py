"""One dataset of a study, from its source to its shards."""

import os
import struct
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from everyrank.errors import DataError, bullets
from everyrank.progress import Progress, say, warn
from everyrank.shards import codec
from everyrank.shards.manifest import DATASET, MANIFEST, Manifest, differences, recorded_shards
from everyrank.shards.reader import ShardDataset
from everyrank.shards.writer import compressor, write_split
from everyrank.shards.zstd import size_and_xxh128
from everyrank.sources import archives, splits
from everyrank.sources.base import Item, Rejected, Source
from everyrank.sources.listing import existing_shards, is_read_in_place, only_shards, source_files
from everyrank.storage import Record, digest_of, replacing_folder, scratch_folder, write_record
from everyrank.study.catalogue import Bundled, Download
from everyrank.study.datasets import SPLITS, Dataset
from everyrank.study.digests import Digests
from everyrank.study.schema import Study

_SPOOL_ROW = struct.Struct("<QQQQB")
_SPOOL_DTYPE = np.dtype(
    [("offset", "<u8"), ("size", "<u8"), ("length", "<u8"), ("identity", "<u8"), ("split", "u1")]
)


def shard_dataset(study: Study, name: str) -> None:
    dataset = study.dataset(name)
    if is_read_in_place(dataset):
        say(f"{name}: existing shards are read in place; there is nothing to write")
    else:
        write_dataset(dataset, study.layout.data(name), Digests(study).dataset(name))


def write_dataset(dataset: Dataset, folder: Path, digest: str = "") -> Record:
    """Shard a source into `folder`. What is there stays until its replacement is complete."""
    # A lone manifest is what an audit of existing shards leaves, before `repack` is turned on.
    if not (folder / DATASET).exists() and any(p.name != MANIFEST for p in folder.glob("*")):
        raise DataError(f"{folder}: holds files that everyrank did not write. Move them away.")
    _hold_against_audit(dataset, folder / MANIFEST)
    kind = import_module(f"everyrank.sources.{dataset.kind}")
    with (
        scratch_folder(folder.with_name(f".{folder.name}.scratch")) as scratch,
        (scratch / "frames").open("w+b") as spool,
        replacing_folder(folder) as fresh,
    ):
        source = _open_source(kind, dataset, scratch / "unpacked")
        rejected = _spool(source, spool, scratch / "rows", folder.name)
        refuse_rejected(dataset, rejected)
        rows = np.fromfile(scratch / "rows", _SPOOL_DTYPE)
        check_count(dataset, len(rows))
        manifests = _write_splits(dataset, rows, spool, fresh)
        info = source.info | kind.describe_training(ShardDataset(fresh / "train"))
        fingerprints = {split: manifest.fingerprint for split, manifest in manifests.items()}
        record = {
            "digest": digest,
            "settings": dataset.model_dump(mode="json"),
            "fingerprint": digest_of([fingerprints, info]),
            "found": len(rows) + len(rejected),
            "splits": {split: manifest.samples for split, manifest in manifests.items()},
            "info": info,
            "rejected": [asdict(entry) for entry in rejected],
        }
        write_record(fresh / DATASET, "dataset", record)
    parts = " + ".join(f"{manifest.samples:,} {split}" for split, manifest in manifests.items())
    say(f"{folder.name}: {record['found']:,} found = {parts} + {len(rejected):,} rejected")
    return record


def _hold_against_audit(dataset: Dataset, manifest: Path) -> None:
    if not (held := recorded_shards(manifest)):
        return
    shards = existing_shards(dataset.origin).items()
    found = {name: size_and_xxh128(path) for name, path in shards if path.exists()}
    if faults := differences(held, found):
        raise DataError(
            f"{dataset.source}: has changed since its audit:"
            f"{bullets(f'{name}: {fault}' for name, fault in faults.items())}\n"
            f"Restore what is named from a copy. If the change is intended, delete {manifest}."
        )


def refuse_rejected(dataset: Dataset, rejected: list[Rejected]) -> None:
    if rejected and dataset.on_bad_file == "fail":
        raise DataError(
            f"{dataset.source}: {len(rejected)} could not be read:"
            f"{bullets(f'{entry.file}: {entry.reason}' for entry in rejected)}\n"
            "Mend or remove them, or add 'on_bad_file: skip' to the dataset to leave them out."
        )
    for entry in rejected:
        warn(f"left out {entry.file}: {entry.reason}")


def check_count(dataset: Dataset, samples: int) -> None:
    if samples == 0:
        raise DataError(f"{dataset.source}: holds no usable {dataset.kind}. Check source and kind.")
    if dataset.expect_samples not in (None, samples):
        raise DataError(
            f"{dataset.source}: has {samples:,} samples, and expect_samples is "
            f"{dataset.expect_samples:,}. Look for lost or added files, or correct the setting."
        )


def _open_source(kind: Any, dataset: Dataset, unpacked: Path) -> Source:
    origin = dataset.origin
    if isinstance(origin, Bundled):
        return kind.open_bundled(dataset)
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
    return kind.open_files(dataset, files)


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
            length = len(item.fields["tokens"]) if "tokens" in item.fields else 1
            identity = int(item.identity[:16], 16) if item.identity else key
            split = SPLITS.index(item.split) if item.split else splits.UNASSIGNED
            rows.write(_SPOOL_ROW.pack(frames.tell(), len(frame), length, identity, split))
            frames.write(frame)
            key += 1
    frames.flush()
    return rejected


def _write_splits(
    dataset: Dataset, rows: np.ndarray, spool: BinaryIO, folder: Path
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
