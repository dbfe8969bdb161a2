"""Reads a tar, plain or compressed, that someone else wrote, and notices when it is not whole."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from everyrank.data.shards import tar
from everyrank.data.shards.limits import Limits
from everyrank.utils.compression import DAMAGE, Pieces, frames_decoded
from everyrank.utils.errors import ShardError

_CHUNK = 1 << 18
_ZSTD, _HAS_CHECKSUM = b"\x28\xb5\x2f\xfd", 4
_SKIPPABLE = b"\x2a\x4d\x18"  # Frames without content, as pzstd writes.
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

    def _note_frame(self, start: bytes) -> None:
        if start[1:4] != _SKIPPABLE and len(start) > len(_ZSTD):
            if not start.startswith(_ZSTD):
                raise ShardError("is not zstd data where a frame has to begin")
            self.checksummed &= bool(start[len(_ZSTD)] & _HAS_CHECKSUM)

    def _unpacked(self, file: BinaryIO) -> BinaryIO:
        stored = io.BufferedReader(Pieces(self._hashed(file)), _CHUNK)
        for suffix, opener in _OTHER_OPENERS.items():
            if self._path.name.lower().endswith(suffix):
                return stored if opener is open else opener(stored, "rb")
        return io.BufferedReader(Pieces(frames_decoded(stored, "zstd", self._note_frame)))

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
        except DAMAGE as error:
            raise ShardError(f"has damaged bytes ({error})") from error
        except OSError as error:
            raise ShardError(f"cannot be read ({error.strerror or error})") from error
