"""Reads gzip, zstd, xz and bzip2 as streams, and notices when one is not whole."""

import bz2
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from everyrank.utils.errors import BadFile
from everyrank.utils.zstd_frames import ZstdFrames

_FEED = 1 << 14  # At gzip's highest ratio, this much unpacks to 16 MiB.
_PIECE = 1 << 20
_FORMATS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS |= {".xz": "xz", ".bz2": "bzip2"}
_DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": partial(zlib.decompressobj, 16 + zlib.MAX_WBITS),
    "xz": lzma.LZMADecompressor,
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


def _output(decoder: Any, data: bytes) -> Iterator[bytes]:
    if not isinstance(decoder, bz2.BZ2Decompressor | lzma.LZMADecompressor):
        yield decoder.decompress(data)
        return
    yield decoder.decompress(data, _PIECE)  # A few bytes of bzip2 can stand for gigabytes.
    while not (decoder.eof or decoder.needs_input):
        yield decoder.decompress(b"", _PIECE)


def _decoded(
    chunks: Iterable[bytes], new_decoder: Callable[[], Any], padded: bool
) -> Iterator[bytes]:
    """Decode frame by frame: bz2's and lzma's readers take a damaged start for the file's end."""
    decoder, is_empty = None, True
    for data in chunks:
        is_empty = False
        while data := data.lstrip(b"\0") if padded and not decoder else data:
            decoder = decoder or new_decoder()
            yield from _output(decoder, data)
            data, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    if decoder or is_empty:
        raise EOFError


def _pieces_of(file: BinaryIO, compression: str) -> Iterator[bytes]:
    # gzip and xz allow zeros after a frame. Zeros alone are a download that never began.
    padded = os.pread(file.fileno(), 1, 0) != b"\0"
    if compression == "zstd":
        return iter(partial(ZstdFrames(file, padded=padded).unpacked().read, _PIECE), b"")
    return _decoded(iter(partial(file.read, _FEED), b""), _DECODERS[compression], padded)


def _unpacked(path: Path, compression: str, most_bytes: float) -> Iterator[bytes]:
    size = 0
    with path.open("rb", buffering=_PIECE) as file:
        try:
            for piece in _pieces_of(file, compression):
                if (size := size + len(piece)) > most_bytes:
                    raise BadFile(
                        f"{path} unpacks to more than {most_bytes:,} bytes; if that is right, "
                        "raise the dataset's limits.expansion"
                    )
                yield piece
        except EOFError as error:
            raise BadFile(
                f"{path} is cut short inside its {compression} data. Copy or download it again"
            ) from error
        except (zlib.error, zstandard.ZstdError, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):  # bz2 raises an OSError without one.
                raise
            raise BadFile(
                f"{path} is damaged, or is not {compression} data ({error}). Copy or download it "
                f"again; if it is not compressed, take {path.suffix} off its name"
            ) from error


def open_unpacked(path: Path, most_bytes: float) -> BinaryIO:
    """Open any file. One whose name says that it is compressed is unpacked as it is read."""
    if compression := compression_of(path.name):
        return io.BufferedReader(Pieces(_unpacked(path, compression, most_bytes)), _PIECE)
    return path.open("rb")
