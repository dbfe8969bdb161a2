"""One CSV file, as spreadsheets and people save it."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from everyrank.errors import BadFile, DataError, suggest
from everyrank.sources.table.settings import Table
from everyrank.text import Texts

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_LARGEST = float(np.finfo(np.float32).max)


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"([1-9]\d{{0,2}}([{grouping}' ]\d{{3}})+|\d+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})
_PLAIN = {
    ".": str.maketrans("", "", ",' "),
    ",": str.maketrans(",", ".", ".' "),
}


def _tidy(cell: str) -> str:
    return cell.translate(_TYPOGRAPHY).strip(" \t\ufeff\u200b")


def _same_name(name: str) -> str:
    return " ".join(_tidy(name).replace("_", " ").split()).casefold()


class Sheet:
    def __init__(self, path: Path, dataset: Table, texts: Texts) -> None:
        self._texts = texts
        self.path, self._label = path, _same_name(dataset.label)
        self._delimiter, self._header_line, self._header = self._find_header(dataset.label)
        named = [name for name in self._header if name]
        if twice := {name for name in named if named.count(name) > 1}:
            raise DataError(f"{path}: two columns are called '{twice.pop()}'. Rename one.")
        for name in dataset.ignore:
            if _same_name(name) not in named:
                raise DataError(f"{path}: has no column '{name}' to ignore; {suggest(name, named)}")
        left_out = {self._label, *map(_same_name, dataset.ignore)}
        self.columns = [name for name in named if name not in left_out]
        if not self.columns:
            raise DataError(f"{path}: has no column but the label. Add columns of numbers.")
        self._decimal = dataset.decimal or self._find_decimal_mark()

    def _records(self, delimiter: str, after: int = 0) -> Iterator[tuple[int, list[str]]]:
        try:
            with self._texts.open(self.path) as file:
                lines = itertools.islice(file, after, None)
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                for cells in reader:
                    yield after + reader.line_num, cells
        except (csv.Error, OSError) as error:
            raise DataError(f"{self.path}: cannot be read ({error}). Save it as CSV.") from error

    def _find_header(self, label: str) -> tuple[str, int, list[str]]:
        """The header is the first line that names the label column; titles may stand above it."""
        widest: list[str] = []
        for delimiter in _DELIMITERS:
            for line, cells in itertools.islice(self._records(delimiter), _LINES_BEFORE_HEADER):
                names = list(map(_same_name, cells))
                if len(names) > 1 and self._label in names:
                    return delimiter, line, names
                widest = max(widest, names, key=len)
        raise DataError(
            f"{self.path}: no header names the column '{label}'. Save it as CSV with a header, and "
            f"give the dataset the label: to predict; {suggest(label, widest[:30])}"
        )

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row and its line, passing over empty rows, comments and repeated headers."""
        for line, raw in self._records(self._delimiter, self._header_line):
            cells = list(map(_tidy, raw))
            comment = len(cells) == 1 and cells[0].startswith(("#", "\x1a"))
            if any(cells) and not comment and not self._is_header(cells):
                yield line, cells

    def _is_header(self, cells: list[str]) -> bool:
        return len(cells) == len(self._header) and all(
            _same_name(cell) == name for cell, name in zip(cells, self._header, strict=True)
        )

    def _find_decimal_mark(self) -> str:
        """Take the mark from the first number that can be read only one way."""
        places = [self._header.index(name) for name in self.columns]
        doubtful = None
        for line, cells in self.rows():
            for cell in (cells[place] for place in places if place < len(cells)):
                marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]
                if len(marks) == 1:
                    return marks[0]
                if marks and ("," in cell or ("." in cell and self._delimiter == ";")):
                    doubtful = doubtful or (line, cell)
        if doubtful:
            raise DataError(
                f"{self.path}, line {doubtful[0]}: {doubtful[1]} can be read in two ways. "
                "Add decimal: '.' or decimal: ',' to the dataset."
            )
        return "."

    def _number(self, cell: str) -> float | None:
        if not _NUMBER[self._decimal].fullmatch(cell):
            return None
        return float(cell.translate(_PLAIN[self._decimal])) + 0.0

    def parse(self, cells: list[str], columns: list[str]) -> tuple[np.ndarray, str]:
        needed = max(place for place, name in enumerate(self._header) if name) + 1
        if len(cells) < needed or any(cells[needed:]):
            raise BadFile(f"has {len(cells)} cells where the header names {needed}")
        row = dict(zip(self._header, cells, strict=False))
        features = []
        for name in columns:
            number = self._number(row[name])
            if number is None or abs(number) > _LARGEST:
                raise BadFile(
                    f"'{row[name]}' in column '{name}' is not a usable number; "
                    "correct it, or list the column under ignore:"
                )
            features.append(number)
        if not (label := row[self._label]):
            raise BadFile("has no label")
        number = self._number(label)
        return np.array(features, np.float32), label if number is None else f"{number:.15g}"

    def labels(self) -> Iterator[str]:
        """Yield the label of each usable row. The others are reported when they are sharded."""
        for _, cells in self.rows():
            try:
                yield self.parse(cells, self.columns)[1]
            except BadFile:
                continue
