"""Text files as people save them."""

import io
import math
from collections.abc import Callable, Iterator
from encodings.aliases import aliases
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from everyrank.utils.compression import open_unpacked
from everyrank.utils.errors import BadFile

BLOCK = 1 << 20
"""How many characters to read at a time."""
# UTF-32 and UTF-16 decode only after their byte-order marks, and the first's begins as the other's.
_USUAL = ("utf_8", "utf_32", "utf_16", "cp1252")


class TextOpener:
    """Opens text files, compressed or not, and remembers those that are not UTF-8.

    `most_unpacked` gives the bytes that a compressed file of some size may unpack to.
    """

    def __init__(
        self,
        encoding: str | None = None,
        most_unpacked: Callable[[int], float] = lambda _: math.inf,
    ) -> None:
        self._given, self._most_unpacked = encoding, most_unpacked
        self._found: dict[Path, str] = {}

    @property
    def other_encodings(self) -> dict[Path, str]:
        return {path: name for path, name in self._found.items() if name != "utf_8"}

    def hand_over(self) -> dict[Path, str]:
        """Return what a worker process has found since the last call, for `take_over`."""
        found, self._found = self.other_encodings, {}
        return found

    def take_over(self, found: dict[Path, str]) -> None:
        self._found |= found

    def open(self, path: Path) -> TextIO:
        """The first call goes through the whole file, so a bad one fails before any is used."""
        if path not in self._found:
            self._found[path] = self._encoding_of(path)
        name = self._found[path]
        return io.TextIOWrapper(self._bytes(path), "utf-8-sig" if name == "utf_8" else name)

    def read(self, path: Path) -> str:
        with self.open(path) as file:
            return file.read()

    def _bytes(self, path: Path) -> BinaryIO:
        return open_unpacked(path, self._most_unpacked(path.stat().st_size))

    def _blocks(self, path: Path, encoding: str, errors: str = "strict") -> Iterator[str]:
        with self._bytes(path) as file, io.TextIOWrapper(file, encoding, errors, "\n") as text:
            yield from iter(partial(text.read, BLOCK), "")

    def _is_in(self, path: Path, encoding: str) -> bool:
        try:
            return all(self._blocks(path, encoding))
        except (UnicodeError, LookupError):
            return False

    def _has_utf8_letters(self, path: Path) -> bool:
        """It reads to the end, where the checksum of a compressed file may explain bad bytes."""
        return sum(not block.isascii() for block in self._blocks(path, "utf_8", "ignore")) > 0

    def _encoding_of(self, path: Path) -> str:
        given = (self._given or "").replace("-", "_")
        allowed = [aliases.get(given, given)] if given else _USUAL
        found = next((name for name in allowed if self._is_in(path, name)), None)
        if found and (given or found != "cp1252"):
            return found
        # Windows-1252 takes nearly any bytes, and would garble a file that has UTF-8 letters.
        if self._has_utf8_letters(path) or not found:
            raise BadFile(
                f"{path.name} is not {self._given or 'UTF-8'} text throughout. If it is "
                "compressed, end its name in .gz, .zst, .xz or .bz2. Otherwise save it as UTF-8, "
                "or give the dataset its encoding:"
            )
        return found
