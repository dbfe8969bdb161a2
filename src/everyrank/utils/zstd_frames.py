"""Follows a zstd file's frames and blocks, since zstandard takes a cut frame for a whole one."""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

import zstandard

_LARGEST_WINDOW = 1 << 31
_SKIPPABLE = b"\x2a\x4d\x18"  # Frames without content, as pzstd writes.
_HAS_CHECKSUM = 4
_REPEATED_BYTE = 1
_PIECE = 1 << 17


class NotZstd(zstandard.ZstdError):
    """Something else stands where a frame has to begin."""


class ZstdFrames:
    """Reading `unpacked()` raises EOFError at a cut, and a ZstdError for other damage.

    `observe` gets each byte of the file once. With `padded`, zeros may stand between frames.
    """

    def __init__(
        self, file: BinaryIO, observe: Callable[[bytes], object] = len, padded: bool = False
    ) -> None:
        self._file, self._observe, self._padded = file, observe, padded
        self._parts = self._frames()
        self.all_have_checksums = True

    def unpacked(self) -> io.RawIOBase:
        decoder = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        reader = decoder.stream_reader(cast(BinaryIO, self), read_across_frames=True)
        return cast(io.RawIOBase, reader)

    def read(self, _: int) -> bytes:
        """Give the decoder the next header or block, whatever size it asks for."""
        return next(self._parts, b"")

    def _take(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError
        self._observe(data)
        return data

    def _frames(self) -> Iterator[bytes]:
        first = self._take(1)
        while first:
            if first != b"\0" or not self._padded:
                yield from self._frame(first + self._take(3))
            self._observe(first := self._file.read(1))

    def _frame(self, magic: bytes) -> Iterator[bytes]:
        if magic[1:] == _SKIPPABLE and magic[0] >> 4 == 5:
            size = int.from_bytes(self._take(4), "little")
            for start in range(0, size, _PIECE):
                self._take(min(_PIECE, size - start))
            return
        if magic != zstandard.FRAME_HEADER:
            raise NotZstd(f"is not zstd data at byte {self._file.tell() - len(magic):,}")
        header = magic + self._take(1)
        has_checksum = bool(header[-1] & _HAS_CHECKSUM)
        self.all_have_checksums &= has_checksum
        header += self._take(zstandard.frame_header_size(header) - len(header))
        is_last = False
        while not is_last:
            header += self._take(3)
            block = int.from_bytes(header[-3:], "little")
            is_last, size = bool(block & 1), 1 if block >> 1 & 3 == _REPEATED_BYTE else block >> 3
            yield header
            if size := size + 4 * (is_last and has_checksum):
                yield self._take(size)
            header = b""
