"""One file of a table, as a header and rows of text."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from everyrank.data.sources import parquet
from everyrank.data.sources.delimited import DELIMITERS, Delimited, Row
from everyrank.data.sources.table import numbers
from everyrank.data.sources.table.names import find, folded, header_of, tidy
from everyrank.data.sources.table.settings import Table
from everyrank.utils.errors import DataError, suggest
from everyrank.utils.text import Texts

_NAME_THE_COLUMNS = (
    "Name its columns in order with  columns: [first, second, ...]  or number them from 1 with  "
    "header: false , and give the dataset the label: to predict."
)


def _is_comment(cells: list[str]) -> bool:
    return len(cells) == 1 and cells[0].startswith(("#", "\x1a"))


def _numeric(cells: list[str]) -> list[int]:
    return [place for place, cell in enumerate(cells) if numbers.marks_that_fit(tidy(cell))]


def _looks_like_data(cells: list[str]) -> bool:
    """Mostly numbers, but not a series such as the years or wavelengths that name columns."""
    named = [cell for cell in map(tidy, cells) if cell]
    readings = ((cell, numbers.marks_that_fit(cell)) for cell in named)
    values = [numbers.number(cell, marks[0]) or 0 for cell, marks in readings if marks]
    steps = [after - before for before, after in itertools.pairwise(values)]
    is_series = len(steps) > 2 and (min(steps) > 0 or max(steps) < 0)
    counts_up = all(step > 0 for step in steps) and all(value % 1 == 0 for value in values)
    return 2 * len(values) > len(named) and not is_series and not counts_up


class CsvSheet:
    """A delimited file, as spreadsheets and people save it."""

    place = "line"
    decimal: str | None = None

    def __init__(self, path: Path, dataset: Table, texts: Texts, features: Sequence[str]) -> None:
        self.path, self._file = path, Delimited(path, texts, dataset.quotes)
        self._header_line, self.long_rows = 0, self._file.long_rows
        if dataset.columns or dataset.header is False:
            self.delimiter = self._file.likeliest_delimiter()
            self.header = header_of(list(dataset.columns) or self._numbered())
        elif features:
            self.delimiter, self._header_line, self.header = self._header_naming(features)
        else:
            self.delimiter, self._header_line, self.header = self._find_header(dataset)
        self._folded_header = list(map(folded, self.header))

    def _numbered(self) -> list[str]:
        widths = [len(cells) for _, cells in self._file.first_rows(self.delimiter) if cells]
        return [str(place + 1) for place in range(max(widths, key=widths.count, default=0))]

    def _find_header(self, dataset: Table) -> tuple[str, int, list[str]]:
        """The header is the first line that names the label column; titles may stand above it."""
        label = dataset.label
        for delimiter in DELIMITERS:
            top = self._file.first_rows(delimiter)
            for line, cells in top:
                if len(cells) > 1 and folded(label) in map(folded, cells):
                    if not dataset.header:
                        self._refuse_data_as_header(top, line, cells, label)
                    return delimiter, line, header_of(cells)
        top = self._file.first_rows(self._file.likeliest_delimiter())
        widest = max((cells for _, cells in top), key=len, default=[])
        if _looks_like_data(widest) or (top[1:] and _numeric(widest) == _numeric(top[-1][1]) != []):
            raise DataError(f"{self.path}: has no header. {_NAME_THE_COLUMNS}")
        raise DataError(
            f"{self.path}: no header names the column '{label}'. Give the dataset the label: to "
            f"predict; {suggest(label, map(folded, widest[:30]))}\nIf this file has no header, "
            "add  columns: [...] . If it has no labels, name the labelled file as the source."
        )

    def _header_naming(self, features: Sequence[str]) -> tuple[str, int, list[str]]:
        """In a file that need not have labels, it is the first line that names most of these."""
        wanted = set(map(folded, features))
        lines = [(d, *row) for d in DELIMITERS for row in self._file.first_rows(d)]

        def fit(place: tuple[str, int, list[str]]) -> tuple[int, int, bool]:
            delimiter, line, cells = place
            # In a lone column, a comma is a decimal mark.
            return len(wanted.intersection(map(folded, cells))), -line, delimiter != ","

        best = max(lines, key=fit, default=None)
        if best is None or not fit(best)[0]:
            raise DataError(
                f"{self.path}: no header names the run's columns, such as '{features[0]}'. "
                "Add a header, or give the names in order as  columns: [first, second, ...]"
            )
        return best[0], best[1], header_of(best[2])

    def _refuse_data_as_header(
        self, top: list[Row], line: int, cells: list[str], label: str
    ) -> None:
        names = list(map(folded, cells))
        place = names.index(folded(label))
        others = [row for _, raw in top if len(row := list(map(folded, raw))) == len(names)]
        recurs = sum(row[place] == names[place] and row != names for row in others)
        has_numbers = any(numbers.marks_that_fit(name) for name in names)
        if _looks_like_data(cells) or recurs > (0 if has_numbers else 1):
            raise DataError(
                f"{self.path}: has no header; '{label}' on line {line} is a value in a row. "
                f"{_NAME_THE_COLUMNS} If that line is the header, add  header: true"
            )

    def rows(self) -> Iterator[Row]:
        """Yield each row and its line, passing over empty rows, comments and repeated headers."""
        for line, raw in self._file.rows(self.delimiter, self._header_line):
            cells = list(map(tidy, raw))
            if any(cells) and not _is_comment(cells) and not self._is_header(cells):
                yield line, cells

    def _is_header(self, cells: list[str]) -> bool:
        # Numbered columns are no header, and a row may well be 1, 2, 3.
        return (
            len(cells) == len(self.header)
            and all(folded(c) == name for c, name in zip(cells, self._folded_header, strict=True))
            and bool(self._header_line or not cells[0].isdigit())
        )


class ParquetSheet:
    place = "row"
    decimal: str | None = "."
    delimiter = ""
    long_rows: frozenset[int] = frozenset()

    def __init__(self, path: Path, dataset: Table) -> None:
        self.path, self._names = path, parquet.column_names(path)
        self.header = header_of(self._names)
        ignored = {find(name, self.header) for name in dataset.ignore}
        pairs = zip(self._names, self.header, strict=True)
        self._used = [name for name, column in pairs if column not in ignored]
        self._classes = parquet.class_names(path)

    def _cell(self, name: str, value: Any) -> str:
        if value is None or value != value:  # The second is NaN.
            return ""
        if name in self._classes:  # The Hub marks a hidden label as -1.
            return self._classes[name][value] if value in range(len(self._classes[name])) else ""
        return tidy(str(value))

    def rows(self) -> Iterator[Row]:
        for number, row in enumerate(parquet.rows(self.path, self._used), 1):
            yield number, [self._cell(name, row.get(name)) for name in self._names]


Sheet = CsvSheet | ParquetSheet


def open_sheet(path: Path, dataset: Table, texts: Texts, features: Sequence[str] = ()) -> Sheet:
    """The header is found by the label's name, or else by those of `features`."""
    if parquet.is_parquet(path):
        return ParquetSheet(path, dataset)
    return CsvSheet(path, dataset, texts, features)
