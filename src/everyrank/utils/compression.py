"""Reads gzip, zstd, xz and bzip2 as streams, and notices when one is not whole."""

import bz2
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from everyrank.utils.errors import BadFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE = 1 << 20
DAMAGE = (zlib.error, gzip.BadGzipFile, zstd.ZstdError, lzma.LZMAError)
_FEED, _FRAME_HEADER = 1 << 17, 18
_FORMATS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS |= {".xz": "xz", ".bz2": "bzip2"}
_DECODERS: dict[str, Callable[[], Any]] = {
    "zstd": partial(
        zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
    "xz": partial(lzma.LZMADecompressor, lzma.FORMAT_XZ),
    "bzip2": bz2.BZ2Decompressor,
}


def compression_of(name: str) -> str | None:
    return _FORMATS.get(os.path.splitext(name)[1].lower())  # noqa: PTH122


def plain_name(name: str) -> str:
    """Return `a.jsonl` for `a.jsonl.gz`, and for `a.jsonl`."""
    return name.rpartition(".")[0] if compression_of(name) else name


class Pieces(io.RawIOBase):
    """A file whose bytes come from an iterator."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def frames_decoded(
    file: BinaryIO, compression: str, at_frame: Callable[[bytes], object] = len
) -> Iterator[bytes]:
    """Decode frame by frame: `bz2.open` and `lzma.open` take a damaged frame for the file's end.

    `at_frame` gets the first bytes of each frame. A cut raises EOFError.
    """
    data = file.read(_FEED)
    while True:
        decoder = _DECODERS[compression]()
        at_frame(data)
        while not decoder.eof:
            if decoder.needs_input and not (data := data or file.read(_FEED)):
                raise EOFError
            yield decoder.decompress(data, PIECE)  # A few bytes can stand for gigabytes.
            data = b""
        data = decoder.unused_data
        while len(data := data.lstrip(b"\0")) < _FRAME_HEADER and (more := file.read(_FEED)):
            data += more  # Zeros may pad a frame.
        if not data:
            return


def _pieces(file: BinaryIO, compression: str | None) -> Iterator[bytes]:
    if compression in _DECODERS:
        return frames_decoded(file, compression)
    if compression and not os.fstat(file.fileno()).st_size:
        raise EOFError
    return iter(partial((gzip.open(file) if compression else file).read, PIECE), b"")


def unpacked(path: Path, most_bytes: float) -> Iterator[bytes]:
    """Yield the bytes of any file. One whose name says that it is compressed is unpacked."""
    size, compression = 0, compression_of(path.name)
    try:
        with path.open("rb") as file:
            for piece in _pieces(file, compression):
                if compression and (size := size + len(piece)) > most_bytes:
                    raise BadFile(
                        f"{path} unpacks to more than {most_bytes:,} bytes; if that is right, "
                        "raise the dataset's limits.expansion"
                    )
                yield piece
    except EOFError as error:
        raise BadFile(
            f"{path} is cut short inside its {compression} data. Copy or download it again"
        ) from error
    except (*DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # bz2 raises an OSError without one.
            raise BadFile(f"{path} cannot be read ({os.strerror(error.errno)})") from error  # type: ignore[union-attr,arg-type]
        raise BadFile(
            f"{path} is damaged, or is not {compression} data ({error}). Copy or download it "
            f"again; if it is not compressed, take {path.suffix} off its name"
        ) from error
