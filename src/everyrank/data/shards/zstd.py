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
from everyrank.utils.errors import ShardError

_LARGEST_WINDOW = 1 << 31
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


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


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
        """Decode frame by frame: zstandard's stream reader takes a cut frame for a whole one."""
        decoder = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        frame = None
        while data := file.read(_FEED):
            self._hash.update(data)
            while data:
                if frame is None:
                    self._look_at_frame(file, file.tell() - len(data))
                    frame = decoder.decompressobj()
                yield frame.decompress(data)
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame is not None:
            raise ShardError("is cut short inside a zstd frame")

    def _look_at_frame(self, file: BinaryIO, offset: int) -> None:
        start = os.pread(file.fileno(), 5, offset)
        if start[:4] == zstandard.FRAME_HEADER:
            self.checksummed &= bool(start[-1] & _HAS_CHECKSUM)
        elif len(start) >= 4 and start[1:4] != _SKIPPABLE:
            raise ShardError(f"is not zstd data at byte {offset:,}")

    def _unpacked(self, file: BinaryIO) -> BinaryIO:
        for suffix, opener in _OTHER_OPENERS.items():
            if self._path.name.lower().endswith(suffix):
                stored = io.BufferedReader(_Pieces(self._hashed(file)), _CHUNK)
                return stored if opener is open else opener(stored, "rb")
        return io.BufferedReader(_Pieces(self._decompressed(file)), _CHUNK)

    def _hashed(self, file: BinaryIO) -> Iterator[bytes]:
        while data := file.read(_CHUNK):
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
