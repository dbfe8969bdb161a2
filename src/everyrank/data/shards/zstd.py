"""Reads a tar, plain or compressed, that someone else wrote, and notices when it is not whole."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
import zstandard

from everyrank.data.shards import tar
from everyrank.data.shards.limits import Limits
from everyrank.utils.compression import Pieces, decoded, zstd_frames
from everyrank.utils.errors import ShardError

_CHUNK = 1 << 18
_FEED = 1 << 14  # At zstd's highest ratio, this much unpacks to 512 MiB.
_SKIPPABLE = b"\x2a\x4d\x18"  # Frames without content, as pzstd writes.
_HAS_CHECKSUM = 4
_OTHER_OPENERS: dict[str, Any] = {
    ".tar": open,
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
TAR_SUFFIXES = (".tar.zst", *_OTHER_OPENERS)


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
        self.checksummed = not path.name.lower().endswith(".tar")

    @property
    def xxh128(self) -> str:
        return self._hash.hexdigest()

    def _decompressed(self, file: BinaryIO) -> Iterator[bytes]:
        new_decoder = zstd_frames()

        def decoder_at(offset: int) -> Any:
            self._look_at_frame(file, offset)
            return new_decoder()

        try:
            yield from decoded(self._hashed(file, _FEED), decoder_at)
        except EOFError as error:
            raise ShardError("is cut short inside a zstd frame") from error

    def _look_at_frame(self, file: BinaryIO, offset: int) -> None:
        start = os.pread(file.fileno(), 5, offset)
        if start[:4] == zstandard.FRAME_HEADER:
            self.checksummed &= bool(start[-1] & _HAS_CHECKSUM)
        elif len(start) >= 4 and start[1:4] != _SKIPPABLE:
            raise ShardError(f"is not zstd data at byte {offset:,}")

    def _unpacked(self, file: BinaryIO) -> BinaryIO:
        for suffix, opener in _OTHER_OPENERS.items():
            if self._path.name.lower().endswith(suffix):
                stored = io.BufferedReader(Pieces(self._hashed(file)), _CHUNK)
                return stored if opener is open else opener(stored, "rb")
        return io.BufferedReader(Pieces(self._decompressed(file)), _CHUNK)

    def _hashed(self, file: BinaryIO, size: int = _CHUNK) -> Iterator[bytes]:
        while data := file.read(size):
            self._hash.update(data)
            yield data

    def __iter__(self) -> Iterator[tar.Member]:
        try:
            with self._path.open("rb", buffering=_CHUNK) as file:
                size = self._path.stat().st_size
                if size == 0:
                    raise ShardError("is empty")
                largest = (self._limits.member_bytes, self._limits.unpacked_bytes(size))
                yield from tar.members(self._unpacked(file), *largest)
                self._hash.update(file.read())  # bz2 and lzma stop at bytes that are not theirs.
        except EOFError as error:
            raise ShardError("is cut short inside its compressed stream") from error
        except (zstandard.ZstdError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise ShardError(f"has damaged bytes ({error})") from error
        except OSError as error:
            raise ShardError(f"cannot be read ({error.strerror or error})") from error
