"""Reads a `.tar.zst` that someone else wrote, and notices when it is not whole."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

import xxhash
import zstandard

from everyrank.errors import ShardError
from everyrank.shards import tar
from everyrank.study.datasets import Limits

_LARGEST_WINDOW = 1 << 31
_CHUNK = 1 << 18


def _walk_frames(file: BinaryIO, size: int) -> bool:
    """Check that each frame ends, which the decoder does not. Return whether all have checksums."""

    def number(offset: int, length: int) -> int:
        if offset + length > size:
            raise ShardError("is cut short inside a zstd frame")
        return int.from_bytes(os.pread(file.fileno(), length, offset), "little")

    offset, all_checksummed = 0, True
    while offset < size:
        magic = number(offset, 4)
        if magic & ~0xF == 0x184D2A50:  # a skippable frame, as pzstd writes
            offset += 8 + number(offset + 4, 4)
            continue
        if magic != zstandard.MAGIC_NUMBER:
            raise ShardError(f"is not zstd data at byte {offset:,}")
        checksummed = bool(number(offset + 4, 1) & 4)
        offset += zstandard.frame_header_size(os.pread(file.fileno(), 18, offset))
        last = False
        while not last:
            block = number(offset, 3)
            last, repeats_one_byte = bool(block & 1), block >> 1 & 3 == 1
            offset += 3 + (1 if repeats_one_byte else block >> 3)
        offset += 4 * checksummed
        all_checksummed &= checksummed
    if offset > size:
        raise ShardError("is cut short inside its last zstd frame")
    return all_checksummed


def size_and_xxh128(path: Path) -> tuple[int, str]:
    checksum = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            checksum.update(chunk)
        return file.tell(), checksum.hexdigest()


class CompressedTar:
    """Iterate for the members; afterwards `xxh128` and `checksummed` describe the file."""

    def __init__(self, path: Path, limits: Limits) -> None:
        self._path, self._limits = path, limits
        self._hash = xxhash.xxh3_128()  # sha256 would add 40% to the time.
        self.checksummed = False

    @property
    def xxh128(self) -> str:
        return self._hash.hexdigest()

    def read(self, size: int) -> bytes:
        """Feed the decoder, hashing on the way so that the file is read once."""
        data = self._file.read(size)
        self._hash.update(data)
        return data

    def __iter__(self) -> Iterator[tar.Member]:
        try:
            with self._path.open("rb") as self._file:
                size = self._path.stat().st_size
                if size == 0:
                    raise ShardError("is empty")
                self.checksummed = _walk_frames(self._file, size)
                decoder = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
                source = cast(BinaryIO, self)
                plain = decoder.stream_reader(source, _CHUNK, read_across_frames=True)
                yield from tar.members(
                    io.BufferedReader(cast(io.RawIOBase, plain), _CHUNK),
                    self._limits.member_bytes,
                    self._limits.unpacked_bytes(size),
                )
        except zstandard.ZstdError as error:
            raise ShardError(f"has damaged bytes ({error})") from error
        except OSError as error:
            raise ShardError(f"cannot be read ({error.strerror})") from error
