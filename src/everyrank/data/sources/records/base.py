"""What every file of records offers, and how the names of its columns are matched."""

import tempfile
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote

from everyrank.data.sources.base import Reader
from everyrank.data.sources.parts import EVERY_RECORD
from everyrank.utils.compression import compression_of
from everyrank.utils.errors import BadFile, DataError

Records = Iterator[tuple[int, dict[str, Any] | BadFile]]
"""Each record's line or row, and its values or its fault."""
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def tidy(cell: str) -> str:
    if cell.isascii():
        return cell.strip()
    return cell.translate(_TYPOGRAPHY).strip().strip("\ufeff\u200b ")


def folded(name: str) -> str:
    """Case, spacing and underscores do not count in a name."""
    return " ".join(tidy(name).replace("_", " ").split()).casefold()


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", folded(name))


@lru_cache(maxsize=256)
def _by_key(columns: tuple[str, ...]) -> dict[str, str]:
    counts = Counter(map(_key, columns))
    return {_key(name): name for name in columns if name and counts[_key(name)] == 1}


@lru_cache(maxsize=4096)
def _find(name: str, columns: tuple[str, ...]) -> str | None:
    return name if name and name in columns else _by_key(columns).get(_key(name))


def find(name: str, columns: Iterable[str]) -> str | None:
    """Return the column that a name means. Of `T` and `t`, each has to be spelt exactly."""
    return _find(name, tuple(columns))


def names_any(cells: Iterable[str], wanted: Collection[str]) -> int:
    return len(set(map(_key, wanted)).intersection(map(_key, cells)))


class RecordFile(ABC):
    """A damaged file raises as it is read. No setting skips it: it may hold any number of rows."""

    unit = "row"
    columns: list[str]
    """Their names as written, without those of `partition`. An unnamed one is empty."""
    classes: Mapping[str, list[str]] = MappingProxyType({})
    """The names behind each column that Hugging Face's `datasets` stores as numbers."""

    def __init__(self, reader: Reader, name: str, path: Path) -> None:
        self.name, self.path, self._reader = name, path, reader
        pairs = (folder.partition("=") for folder in name.split("/")[:-1])
        self.partition = {
            unquote(column): None if value == _NULL_PARTITION else unquote(value)
            for column, equals, value in pairs
            if column and equals
        }
        """The columns that its folders give it, as in `region=north/part-0.parquet`."""

    @abstractmethod
    def records(self, places: range = EVERY_RECORD, columns: Collection[str] = ()) -> Records:
        """Values outside `places`, and outside `columns` if there are any, may be left out."""

    def _refuse_repeated_names(self) -> None:
        counts = Counter(filter(None, self.columns))
        if twice := [name for name, count in counts.items() if count > 1]:
            raise DataError(f"{self.path}: two columns are called '{twice[0]}'. Rename one.")

    @cached_property
    def _seekable(self) -> Path:
        """The file, or for a binary format that is compressed as a whole, an unpacked copy."""
        with self.path.open("rb") as file:  # pandas' name.parquet.gzip is compressed inside only.
            if not compression_of(self.name) or file.read(4) == b"PAR1":
                return self.path
        self._copy = tempfile.NamedTemporaryFile(dir=self._reader.scratch)  # noqa: SIM115
        self._copy.writelines(self._reader.texts.bytes_of(self.path))
        self._copy.flush()
        return Path(self._copy.name)
