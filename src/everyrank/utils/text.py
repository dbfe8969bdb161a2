"""Text files as people save them."""

import math
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from everyrank.utils.errors import BadFile


class Texts:
    """Opens text files, with any line ending, and remembers those that are not UTF-8."""

    def __init__(self, encoding: str | None = None) -> None:
        self._given = encoding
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
        if path not in self._found:
            self._found[path] = self._encoding_of(path)
        return path.open(encoding=self._found[path].replace("utf_8", "utf-8-sig"))

    def read(self, path: Path) -> str:
        with self.open(path) as file:
            return file.read()

    def _encoding_of(self, path: Path) -> str:
        data = path.read_bytes()
        allowed = [self._given] if self._given else ["utf_8", "utf_16", "utf_32"]
        # Windows-1252 takes nearly any bytes, and would garble a file that has UTF-8 letters.
        if not self._given and not data.isascii() and data.decode(errors="ignore").isascii():
            allowed.append("cp1252")
        best = from_bytes(data, cp_isolation=allowed, threshold=math.inf).best()
        if best is None:
            raise BadFile(
                f"{path.name} is not {self._given or 'UTF-8'} text throughout. Save it as UTF-8, "
                "or give the dataset its encoding:"
            )
        return best.encoding
