"""Random access to the samples of one split."""

import os
import resource
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from everyrank.data.shards.codec import Sample, decode
from everyrank.data.shards.encoding import Encoding
from everyrank.data.shards.manifest import INDEX, Manifest, size_fault
from everyrank.utils.errors import ShardError
from everyrank.utils.storage import sha256_of

REPAIR = "Restore it from a copy, or write it again with everyrank shard STUDY DATASET."


def _most_open_files() -> int:
    """Leave room for a study's other splits, and for the process's other files."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 16 if allowed == resource.RLIM_INFINITY else max(1, allowed // 4)


class ShardDataset:
    """A map-style dataset over one split's folder, such as `results/data/digits/train`.

    A sample is a dict of NumPy arrays, integers and strings, with its `__key__`. Each is read
    and decompressed alone, and checked against the index; damage raises `ShardError`. A split
    whose content fits in `cache_mb` stays in memory once read, so treat samples as read-only.
    """

    def __init__(self, folder: str | Path, cache_mb: float = 0) -> None:
        self._open: dict[int, int] = {}
        self.folder = Path(folder)
        self.manifest = Manifest.read(self.folder)
        self._check_index()
        self.index = np.asarray(np.load(self.folder / INDEX, mmap_mode="r"))
        self.encoding = Encoding(**self.manifest.encoding) if self.manifest.encoding else None
        self.bytes_read = 0
        self._cache_mb = cache_mb
        self._caching = self.manifest.unpacked_bytes <= cache_mb * 2**20
        self._cache: dict[int, Sample] = {}
        self._decompressor = zstandard.ZstdDecompressor()

    def _check_index(self) -> None:
        path = self.folder / INDEX
        if not path.is_file() or sha256_of(path) != self.manifest.index_sha256:
            raise ShardError(f"{path}: is missing, or not the index of this manifest. {REPAIR}")

    @property
    def dataset_folder(self) -> Path:
        """The folder of the whole dataset, also for a view of it."""
        return Path(os.path.normpath(self.folder / self.manifest.shards[0].name)).parent.parent

    def __len__(self) -> int:
        return self.manifest.samples

    def __iter__(self) -> Iterator[Sample]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: int) -> Sample:
        sample = self._cache.get(position)
        if sample is None:
            sample = self._read(position)
            if self._caching:
                self._cache[position] = sample
        return sample

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned DataLoader worker opens files of its own.
        return type(self), (self.folder, self._cache_mb)

    def __del__(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _read(self, position: int) -> Sample:
        key, offset, size, shard, crc32, _ = self.index.item(position)
        frame = os.pread(self._descriptor(shard), size, offset)
        if zlib.crc32(frame) != crc32:
            raise self._damaged(shard, f"has changed bytes in sample {key}, at offset {offset:,}")
        self.bytes_read += size
        sample = decode(self._decompressor.decompress(frame))
        return self.encoding(sample) if self.encoding else sample

    def _descriptor(self, shard: int) -> int:
        if shard not in self._open:
            expected = self.manifest.shards[shard]
            path = self.folder / expected.name
            if not path.is_file():
                raise self._damaged(shard, "is missing")
            if fault := size_fault(expected.bytes, path.stat().st_size):
                raise self._damaged(shard, fault)
            if len(self._open) >= _most_open_files():
                os.close(self._open.pop(next(iter(self._open))))
            self._open[shard] = os.open(path, os.O_RDONLY)
        return self._open[shard]

    def _damaged(self, shard: int, fault: str) -> ShardError:
        return ShardError(f"{self.folder / self.manifest.shards[shard].name}: {fault}. {REPAIR}")
