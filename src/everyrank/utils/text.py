"""Turns a file's bytes into text: UTF-8, or what a byte-order mark or `encoding` says."""

import codecs
import io
import math
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import webencodings

from everyrank.utils.compression import PIECE, Pieces, unpacked
from everyrank.utils.errors import BadFile

AROUND = "\ufeff\x1a"
"""What editors leave around a text: a second byte-order mark, and the end of a DOS file."""


class TextOpener:
    """Opens text files, compressed or not. Every line ending becomes `\\n`.

    `most_unpacked` gives the bytes that a compressed file of some size may unpack to.
    """

    def __init__(
        self,
        encoding: str | None = None,
        most_unpacked: Callable[[int], float] = lambda _: math.inf,
    ) -> None:
        self._name, self._most_unpacked = encoding or "UTF-8", most_unpacked

    def bytes_of(self, path: Path) -> Iterator[bytes]:
        return unpacked(path, self._most_unpacked(path.stat().st_size if path.exists() else 0))

    def blocks(self, path: Path, errors: str = "strict") -> Iterator[str]:
        """Yield the text a megabyte or so at a time."""
        encoding = webencodings.Encoding(self._name, codecs.lookup(self._name))
        newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
        data = self.bytes_of(path)
        try:
            for text in webencodings.iter_decode(data, encoding, errors)[0]:
                block = newlines.decode(text)
                if "\0" in block:  # As in UTF-16 without its mark, and in binary files.
                    raise self._not_text(
                        path, line + block.count("\n", 0, block.index("\0")), ", as it has a NUL"
                    )
                line += block.count("\n")
                yield block
        except UnicodeError as error:
            deque(data, 0)  # The checksum at the end of a compressed file may explain it.
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise self._not_text(path, line + before.count(b"\n")) from error
        yield newlines.decode("", final=True)

    def _not_text(self, path: Path, line: int, sign: str = "") -> BadFile:
        return BadFile(
            f"{path}, line {line}: is not {self._name} text{sign}. Save it as UTF-8, or name the "
            "dataset's encoding, as in  encoding: cp1252  for Excel's CSV in Western Europe. If it "
            "is compressed, end its name in .gz, .zst, .xz or .bz2"
        )

    def lines(self, path: Path, longest: int) -> Iterator[tuple[int, str]]:
        """Yield runs of whole lines, each with the number of its first. All lines end in `\\n`."""
        line, waiting, length = 1, list[str](), 0
        for block in self.blocks(path):
            whole, newline, rest = block.rpartition("\n")
            if length + len(block) > longest:
                lengths = list(map(len, block.split("\n")))
                lengths[0] += length
                for number in (n for n, size in enumerate(lengths, line) if size > longest):
                    raise too_long(f"{path}, line {number}", longest)
            length = len(rest) + (0 if newline else length)
            if newline:
                text, waiting = "".join([*waiting, whole, newline]), []
                yield line, text
                line += text.count("\n")
            waiting.append(rest)
        if last := "".join(waiting).rstrip(AROUND):
            yield line, last + "\n"

    def open(self, path: Path) -> TextIO:
        data = Pieces(map(str.encode, self.blocks(path)))
        return io.TextIOWrapper(io.BufferedReader(data, PIECE), "utf-8")

    def read(self, path: Path, errors: str = "strict") -> str:
        return "".join(self.blocks(path, errors))


def too_long(place: str, longest: int) -> BadFile:
    return BadFile(
        f"{place}: has over {longest:,} characters; if that is right, raise the dataset's "
        "limits.line_mb and limits.member_mb"
    )
