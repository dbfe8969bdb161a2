"""One file of a table, as a header and rows of text."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from everyrank.data.sources import parquet
from everyrank.data.sources.delimited import DELIMITERS, Delimited, Lines, Row
from everyrank.data.sources.table import numbers
from everyrank.data.sources.table.names import find, folded, header_of, tidy
from everyrank.data.sources.table.numbers import Column
from everyrank.data.sources.table.settings import Table
from everyrank.utils.errors import DataError, suggest
from everyrank.utils.text import TextOpener

EMPTY_STRING = '""'
"""The cell of a Parquet string that is empty, and yet not null."""
_ROWS_MEASURED = 100
_NAME_THE_COLUMNS = (
    "Name its columns in order with  columns: [first, second, ...]  or number them from 1 with  "
    "header: false , and give the dataset the label: to predict."
)


def _is_comment(cells: list[str]) -> bool:
    return len(cells) == 1 and cells[0].startswith(("#", "\x1a"))


def _is_tidy(text: str) -> bool:
    return text.isascii() and " " not in text and "\t" not in text


def _tidied(column: Column) -> Column:
    is_tidy = isinstance(column, np.ndarray) or _is_tidy("".join(column))
    return column if is_tidy else list(map(tidy, column))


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
    partitions: frozenset[str] = frozenset()
    types: Mapping[str, parquet.ColumnType] = MappingProxyType({})

    def __init__(
        self, path: Path, dataset: Table, texts: TextOpener, features: Sequence[str]
    ) -> None:
        self.path, self._file = path, Delimited(path, texts, dataset.quotes)
        self._header_line, self.long_rows = 0, self._file.long_rows
        if dataset.columns or dataset.header is False:
            self.delimiter = self._file.likeliest_delimiter()
            names = list(dataset.columns) or self._numbered()
        elif features:
            self.delimiter, self._header_line, names = self._header_naming(features)
        else:
            self.delimiter, self._header_line, names = self._find_header(dataset)
        self.header = header_of(names)
        self.as_written = dict(zip(self.header, map(tidy, names), strict=True))
        self._folded_header = list(map(folded, self.header))
        self._first_word = "".join(self._folded_header[:1]).partition(" ")[0]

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
                    return delimiter, line, cells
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
        return best[0], best[1], best[2]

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

    def pieces(self, rows: int) -> Iterator[Lines]:
        """Lines up to the header are among them, and so are checked: a header can hide rows."""
        return self._file.pieces(self.delimiter, rows)

    def rows_in(self, piece: Lines) -> Iterator[Row]:
        """Yield each row and its line, passing over empty rows, comments and repeated headers."""
        all_are_tidy = _is_tidy(piece.text)
        for line, raw in self._file.rows_in(piece, self.delimiter):
            cells = raw if all_are_tidy or _is_tidy("".join(raw)) else list(map(tidy, raw))
            if line > self._header_line and self._is_data(cells):
                yield line, cells

    def columns_in(self, piece: Lines, numeric: Collection[int]) -> list[Column] | None:
        """Return the cells of `rows_in` by column, if it is plain that each line is a whole row.

        That is far faster. The columns at `numeric` come as arrays if all their cells are numbers.
        """
        width, delimiter = len(self.header), self.delimiter
        if piece.first <= self._header_line or width < 2:  # A comment has one cell.
            return None
        lines = self._file.plain_lines(piece, delimiter, width)
        if not lines or any(map(self._is_passed_over, lines)):
            return None
        columns = numbers.parse_lines(lines, delimiter, width, numeric)
        if columns is None:
            cells = delimiter.join(lines).split(delimiter)
            columns = [cells[place::width] for place in range(width)]
        if _is_tidy(piece.text.replace("\t", "") if delimiter == "\t" else piece.text):
            return columns
        return list(map(_tidied, columns))

    def _is_passed_over(self, line: str) -> bool:
        first = tidy(line.partition(self.delimiter)[0])
        if first and self._first_word not in first.casefold():  # Only to rule out most quickly.
            return False
        return not self._is_data(list(map(tidy, line.split(self.delimiter))))

    def _is_data(self, cells: list[str]) -> bool:
        return any(cells) and not _is_comment(cells) and not self._is_header(cells)

    def misfit(self, cells: list[str], width: int) -> str:
        return f"has {len(cells)} cells where the header names {width}"

    def _is_header(self, cells: list[str]) -> bool:
        # Numbered columns are no header, and a row may well be 1, 2, 3.
        return (
            self._first_word in cells[0].casefold()  # Only to rule out most rows quickly.
            and len(cells) == len(self.header)
            and all(folded(c) == name for c, name in zip(cells, self._folded_header, strict=True))
            and bool(self._header_line or not cells[0].isdigit())
        )


class ParquetSheet:
    """A Parquet file, with the columns of its partition folders, and each list spread out."""

    place = "row"
    decimal: str | None = "."
    delimiter = ""
    long_rows: frozenset[int] = frozenset()

    def __init__(self, name: str, path: Path, dataset: Table, reads_ignored: bool) -> None:
        self.path, self._classes = path, parquet.class_names(path)
        stored = parquet.column_names(path)
        self._partition = {k: v for k, v in parquet.partition_of(name).items() if k not in stored}
        self._names = [*stored, *self._partition]
        columns = dict(zip(self._names, header := header_of(self._names), strict=True))
        of_split = {find(name, header) for name in dataset.split.columns}
        ignored = {find(name, header) for name in dataset.ignore} - of_split
        self._unused = {name for name in self._names if columns[name] in ignored}
        self._read = [name for name in stored if reads_ignored or name not in self._unused]
        types = parquet.column_types(path)
        types.update(dict.fromkeys([*self._classes, *self._partition], "string"))
        whole = {find(name, header) for name in (dataset.label, *dataset.categories)}
        whole |= ignored | of_split
        lists = [
            name for name in stored if types.get(name) == "list" and columns[name] not in whole
        ]
        self._lengths = {name: self._usual_length(name) for name in lists}
        self.as_written = {
            columns[name] + index: name + index
            for name in self._names
            for index in self._indices(name)
        }
        self.header = [
            columns[name] + index for name in self._names for index in self._indices(name)
        ]
        self.types = {columns[name]: types[name] for name in self._names if name in types}
        self.partitions = frozenset(columns[name] for name in self._partition)

    def _usual_length(self, name: str) -> int:
        lists = filter(None, (row[name] for row in parquet.rows(self.path, [name])))
        lengths = Counter(map(len, itertools.islice(lists, _ROWS_MEASURED)))
        return max(lengths, key=lengths.__getitem__, default=1)

    def _indices(self, name: str) -> list[str]:
        return [f"[{n}]" for n in range(self._lengths[name])] if name in self._lengths else [""]

    def _cell(self, name: str, value: Any) -> str:
        if value is None or value != value:  # The second is NaN.
            return ""
        if isinstance(value, parquet.UnreadableCell):
            if name in self._unused:
                return ""
            raise DataError(
                f"{self.path}: a value in the column '{name}' cannot be read ({value.reason}). "
                "Mend it, or list the column under ignore:"
            )
        if name in self._classes:  # The Hub marks a hidden label as -1.
            return self._classes[name][value] if value in range(len(self._classes[name])) else ""
        return tidy(str(value)) or EMPTY_STRING

    def pieces(self, rows: int) -> Iterator[list[Row]]:
        remaining = self._rows()
        return iter(lambda: list(itertools.islice(remaining, rows)), [])

    def rows_in(self, piece: list[Row]) -> Iterator[Row]:
        return iter(piece)

    def columns_in(self, piece: list[Row], numeric: Collection[int]) -> None:
        """Parquet's cells are made row by row."""

    def _rows(self) -> Iterator[Row]:
        """A row with a list of another length has only one cell, which says so."""
        for number, stored in enumerate(parquet.rows(self.path, self._read), 1):
            row, cells = stored | self._partition, list[str]()
            for name in self._names:
                value, length = row.get(name), self._lengths.get(name)
                if length and value is not None and len(value) != length:
                    cells = [f"has {len(value)} numbers in '{name}', where others have {length}"]
                    break
                entries = (value or [None] * length) if length else [value]
                cells += [self._cell(name, entry) for entry in entries]
            yield number, cells

    def misfit(self, cells: list[str], width: int) -> str:
        return cells[0]


Sheet = CsvSheet | ParquetSheet


def rows_of(sheet: Sheet) -> Iterator[Row]:
    pieces: Iterator[Any] = sheet.pieces(_ROWS_MEASURED)
    return itertools.chain.from_iterable(map(sheet.rows_in, pieces))


def open_sheet(
    name: str, path: Path, dataset: Table, texts: TextOpener, features: Sequence[str] = ()
) -> Sheet:
    """The header is found by the label's name, or in a file to predict for by `features`."""
    if parquet.is_parquet(path):
        return ParquetSheet(name, path, dataset, reads_ignored=bool(features))
    return CsvSheet(path, dataset, texts, features)
