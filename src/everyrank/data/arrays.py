"""Files of integers that are mapped from disk, and checked block by block as they are read.

A file has the values, the CRC-32 of each block of them, their number, and their NumPy type.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from everyrank.utils.errors import ShardError
from everyrank.utils.storage import flush_to_disk

_BLOCK_BYTES = 4096
_FOOTER = struct.Struct("<Q3s")
_TYPES = (b"<u2", b"<u4", b"<i8")


@contextmanager
def writing_array(path: Path, dtype: DTypeLike) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends values. The file appears once the block has succeeded."""
    kind, partial = np.dtype(dtype), path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w+b") as file:
            yield lambda values: file.write(np.ascontiguousarray(values, kind).data)
            count = file.tell() // kind.itemsize
            file.seek(0)
            checksums = np.fromiter(
                map(zlib.crc32, iter(lambda: file.read(_BLOCK_BYTES), b"")), "<u4"
            )
            file.write(checksums.tobytes() + _FOOTER.pack(count, kind.str.encode()))
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class CheckedArray:
    """Opening one takes the same time and memory whatever its size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.is_file() or path.stat().st_size < _FOOTER.size:
            raise self._damaged("is missing or empty")
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        content.madvise(mmap.MADV_RANDOM)
        count, kind = _FOOTER.unpack(content[-_FOOTER.size :])
        size = count * int(kind[2:]) if kind in _TYPES else len(content)
        blocks = -(-size // _BLOCK_BYTES)
        if len(content) != size + 4 * blocks + _FOOTER.size:
            raise self._damaged("is cut short or changed")
        self.unchecked = np.frombuffer(content, kind.decode(), count)
        self._checksums = np.frombuffer(content, "<u4", blocks, size)
        self._per_block = _BLOCK_BYTES // self.unchecked.itemsize

    def __len__(self) -> int:
        return len(self.unchecked)

    def _damaged(self, fault: str) -> ShardError:
        return ShardError(
            f"{self._path}: {fault}. Delete it, and the same command writes it again from the "
            "shards."
        )

    def _check_block(self, block: int) -> None:
        values = self.unchecked[block * self._per_block : (block + 1) * self._per_block]
        if zlib.crc32(values.data) != self._checksums.item(block):
            raise self._damaged(f"has changed bytes after offset {block * _BLOCK_BYTES:,}")

    def read(self, start: int, stop: int) -> np.ndarray:
        for block in range(start // self._per_block, -(-stop // self._per_block)):
            self._check_block(block)
        return self.unchecked[start:stop]

    def item(self, place: int, /) -> int:
        self._check_block(place // self._per_block)
        return self.unchecked.item(place)


def stored_arrays(
    paths: Sequence[Path], compute: Callable[[], Sequence[np.ndarray]]
) -> list[CheckedArray]:
    """Open files that one process computes for all others, if any of them is missing."""
    if not all(map(Path.exists, paths)):
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with FileLock(paths[0].with_name(".lock")):
            if not all(map(Path.exists, paths)):
                for path, values in zip(paths, compute(), strict=True):
                    with writing_array(path, "<i8") as append:
                        append(values)
    return list(map(CheckedArray, paths))
