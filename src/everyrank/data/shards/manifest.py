"""What is known about a split's shards, and whether the files still agree with it."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from everyrank.utils.storage import Record, read_record, write_record

MANIFEST = "manifest.json"
INDEX = "index.npy"
DATASET = "dataset.json"
WITH_VALIDATION = "with-validation"
INDEX_ROW = np.dtype(
    [
        ("key", "<u8"),
        ("offset", "<u8"),
        ("size", "<u8"),
        ("shard", "<u4"),
        ("crc32", "<u4"),
        ("length", "<u8"),
    ]
)
Files = dict[str, tuple[int, str]]
"""Each shard's size and checksum, by name."""


@dataclass(frozen=True)
class Shard:
    name: str
    samples: int
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    samples: int
    unpacked_bytes: int
    fingerprint: str
    index_sha256: str
    shards: list[Shard]
    """A view lists shards in another folder, by their relative paths."""
    encoding: Record | None = None
    """The arguments of the `Encoding` that a fold applies to each sample as it is read."""

    @property
    def files(self) -> Files:
        return {shard.name: (shard.bytes, shard.sha256) for shard in self.shards}

    def write(self, folder: Path) -> None:
        write_record(
            folder / MANIFEST, "manifest", {k: v for k, v in asdict(self).items() if v is not None}
        )

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        record = read_record(folder / MANIFEST, "manifest")
        return cls(
            record["samples"],
            record["unpacked_bytes"],
            record["fingerprint"],
            record["index_sha256"],
            [Shard(**shard) for shard in record["shards"]],
            record.get("encoding"),
        )


def fold_folder(dataset_folder: Path, fold: int | None) -> Path:
    """Return the folder with the `dataset.json` and the splits of a fold, counted from 1."""
    return dataset_folder / f"fold-{fold}" if fold else dataset_folder


def with_validation(folder: Path) -> Path:
    """Return the folder of a dataset or a fold as a run that chooses sees it.

    That is its own if it has validation and test splits, or too few samples to cut one from.
    """
    return folder / WITH_VALIDATION if (folder / WITH_VALIDATION).is_dir() else folder


def recorded_shards(manifest: Path) -> Files:
    """Return what the first audit of existing shards found, if there has been one."""
    shards = read_record(manifest, "existing-shards")["shards"] if manifest.exists() else []
    return {shard["name"]: (shard["bytes"], shard["xxh128"]) for shard in shards}


def size_fault(expected: int, size: int) -> str | None:
    if size == expected:
        return None
    if size == 0:
        return "is empty"
    change = "is cut short" if size < expected else "has grown"
    return f"{change}: it has {size:,} bytes where the manifest says {expected:,}"


def differences(listed: Files, found: Files) -> dict[str, str]:
    """Return what is wrong with each shard."""
    by_content = {checksum: name for name, (_, checksum) in listed.items()}
    faults = {name: "is missing" for name in listed if name not in found}
    for name, (size, checksum) in found.items():
        if name not in listed:
            faults[name] = "is extra: the manifest does not list it"
        elif checksum == listed[name][1]:
            continue
        elif checksum in by_content:
            faults[name] = f"is swapped: it holds what the manifest lists as {by_content[checksum]}"
        else:
            faults[name] = (
                size_fault(listed[name][0], size)
                or "has changed bytes: its checksum is not the manifest's"
            )
    return dict(sorted(faults.items()))
