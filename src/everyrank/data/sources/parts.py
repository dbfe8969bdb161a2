"""Which range of a source one of several jobs reads, and where it leaves its work."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from everyrank.utils.errors import DataError

EVERY_RECORD = range(2**63 - 1)


class ByteRange(NamedTuple):
    """Where a part starts and ends within a file, each from 0 to 1."""

    start: Fraction
    end: Fraction

    def of_records(self, count: Callable[[], int]) -> range:
        """Return the places of its records. Only a file that is shared has to be counted."""
        if self == (0, 1):
            return EVERY_RECORD
        total = count()
        return range(math.floor(self.start * total), math.floor(self.end * total))


@dataclass(frozen=True)
class Part:
    """One of `count` equal ranges of a source's bytes. Laid end to end, they are the source."""

    number: int = 1
    """From 1. Part 0 is empty: the job that joins the others opens the source as that."""
    count: int = 1

    def __str__(self) -> str:
        return f"{self.number}-of-{self.count}"

    @classmethod
    def parse(cls, text: str) -> "Part":
        found = re.fullmatch(r"([0-9]+)-of-([0-9]+)", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise DataError(f"'{text}' names no part. Write the second of four as 2-of-4.")
        return cls(int(found[1]), int(found[2]))

    def folder(self, dataset_folder: Path, digest: str) -> Path:
        """Under the dataset's digest, so that the parts of another source are never joined."""
        return parts_folder(dataset_folder) / digest[:16] / str(self)

    def ranges(self, files: dict[str, Path]) -> dict[str, ByteRange]:
        """Return the files that this part reaches into."""
        if self == Part():
            return dict.fromkeys(files, ByteRange(Fraction(0), Fraction(1)))
        # An empty file and a link to nothing need a part too, which reports them.
        sizes = {name: path.stat().st_size if path.exists() else 0 for name, path in files.items()}
        length = Fraction(sum(sizes.values()) + len(sizes), self.count)
        start, found = (self.number - 1) * length, {}
        for name, size in sizes.items():
            if start < size + 1 and start + length > 0:
                ends = (edge / (size + 1) for edge in (start, start + length))
                found[name] = ByteRange(*(min(max(end, Fraction(0)), Fraction(1)) for end in ends))
            start -= size + 1
        return found

    def whole_files(self, files: dict[str, Path]) -> list[str]:
        """Return the files that start in this part."""
        return [name for name, span in self.ranges(files).items() if span.start == 0]


def parts_of(count: int) -> list[Part]:
    return [Part(number, count) for number in range(1, count + 1)]


def parts_folder(dataset_folder: Path) -> Path:
    return dataset_folder.with_name(f".{dataset_folder.name}.parts")


def finished_parts(dataset_folder: Path, digest: str) -> list[Path]:
    """Return the folders of all parts of the source in order, or none if a part is missing."""
    for first in sorted(Part().folder(dataset_folder, digest).parent.glob("1-of-*")):
        parts = parts_of(Part.parse(first.name).count)
        folders = [part.folder(dataset_folder, digest) for part in parts]
        if all(map(Path.exists, folders)):
            return folders
    return []
