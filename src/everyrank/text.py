"""Text files as people save them."""

import codecs
import io
from pathlib import Path
from typing import TextIO

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while chunk := file.read(1 << 20):
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


def open_text(path: Path) -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32 with a mark, or else Windows-1252, with any line ending."""
    return io.TextIOWrapper(path.open("rb"), encoding=_encoding_of(path), errors="replace")


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
