"""A file of records as a table: its columns by their folded names, and its cells as text."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from statistics import mode
from typing import Any, NamedTuple

from everyrank.data.sources.records.arrow import UnreadableCell
from everyrank.data.sources.records.base import RecordFile, find, folded
from everyrank.data.sources.records.delimited import Delimited
from everyrank.data.sources.records.grid import Grid
from everyrank.data.sources.table import numbers
from everyrank.data.sources.table.settings import Table
from everyrank.utils.errors import BadFile, DataError, suggest

EMPTY_STRING = '""'
"""The cell of a string that is empty, and yet not null."""
_CELLS_AT_ONCE, _ROWS_AT_ONCE, _ROWS_MEASURED = 1 << 18, 4096, 1000
_NAME_THE_COLUMNS = (
    "Name its columns in order with  columns: [first, second, ...]  or number them from 1 with  "
    "header: false , and give the dataset the label: to predict."
)


class Cells(NamedTuple):
    lines: Sequence[int]
    columns: dict[str, Any]
    """Each column's cells, or an array of its numbers. Those of a bad row are empty."""
    faults: dict[int, BadFile]
    """By the row's place here."""


def _numeric(cells: list[str]) -> list[bool]:
    return [bool(numbers.marks_that_fit(cell)) for cell in cells]


def _looks_like_data(cells: list[str]) -> bool:
    """Mostly numbers, but not a series such as the years or wavelengths that name columns."""
    readings = [(cell, numbers.marks_that_fit(cell)) for cell in cells if cell]
    values = [numbers.feature(cell, marks[0]) or 0 for cell, marks in readings if marks]
    steps = [after - before for before, after in itertools.pairwise(values)]
    is_series = len(steps) > 2 and (min(steps) > 0 or max(steps) < 0)
    counts_up = all(step > 0 for step in steps) and all(value % 1 == 0 for value in values)
    return 2 * len(values) > len(readings) and not is_series and not counts_up


def lacks_label(label: str, file: RecordFile) -> str:
    if isinstance(file, Grid) and file.top[1:]:
        shape = _numeric(file.columns)
        if _looks_like_data(file.columns) or (any(shape) and shape == _numeric(file.top[-1][1])):
            return f"{file.path}: has no header. {_NAME_THE_COLUMNS}"
    return (
        f"{file.path}: no header names the column '{label}'. Give the dataset the label: to "
        f"predict; {suggest(label, map(folded, file.columns[:30]))}\nIf this file has no header, "
        "add  columns: [...] . If it has no labels, name the labelled file as the source."
    )


def refuse_data_as_header(label: str, file: Grid) -> None:
    """The label's name may be a value of the first row, in a file that has no header."""
    names = list(map(folded, file.columns))
    place = names.index(folded(label))
    others = [row for _, raw in file.top if len(row := list(map(folded, raw))) == len(names)]
    recurs = sum(row[place] == names[place] and row != names for row in others)
    if _looks_like_data(file.columns) or recurs > (not any(_numeric(names))):
        raise DataError(
            f"{file.path}: has no header; '{label}' on line {file.header_line} is a value in a "
            f"row. {_NAME_THE_COLUMNS} If that line is the header, add  header: true"
        )


class TableFile:
    def __init__(self, file: RecordFile, dataset: Table, reads_ignored: bool) -> None:
        self.file, self.path, self.has_nulls = file, file.path, not isinstance(file, Grid)
        written = list(dict.fromkeys(filter(None, [*file.columns, *file.partition])))
        counts = Counter(map(folded, written))
        self._names = {n: folded(n) if counts[folded(n)] == 1 else n for n in written}
        whole = {
            find(n, written) for n in (dataset.label, *dataset.categories, *dataset.split.columns)
        }
        self._unused = {find(name, written) for name in dataset.ignore} - whole
        self._read = [n for n in written if reads_ignored or n not in self._unused]
        self._codes = (
            whole - {find(dataset.label, written)} if dataset.label_type == "number" else whole
        )
        first = itertools.islice(file.records(columns=self._read), _ROWS_MEASURED * self.has_nulls)
        rows = [values for _, values in first if isinstance(values, dict)]
        self._lengths: dict[str, int] = {}
        self.strings = {
            self._names[name] for name in (*file.classes, *file.partition) if name in written
        }
        """The columns that the file itself says are strings."""
        for name in self._read:
            values = [row[name] for row in rows if row.get(name) not in (None, [])]
            if values and all(isinstance(value, str) for value in values):
                self.strings.add(self._names[name])
            elif values and name not in whole | self._unused and all(map(_is_vector, values)):
                self._lengths[name] = mode(map(len, values))
        self.as_written = {
            self._names[name] + index: name + index
            for name in written
            for index in self._indices(name)
        }
        """The columns. A list of numbers gives one for each entry."""
        self.partitions = {self._names[name] for name in file.partition if name not in file.columns}

    def _indices(self, name: str) -> list[str]:
        return [f"[{n}]" for n in range(self._lengths[name])] if name in self._lengths else [""]

    def chunks(self) -> Iterator[Any]:
        if isinstance(self.file, Grid):
            return self.file.chunks()
        records = self.file.records(columns=self._read)
        size = min(_ROWS_AT_ONCE, 1 + _CELLS_AT_ONCE // len(self.as_written))
        return iter(lambda: list(itertools.islice(records, size)), [])

    def cells_in(self, chunk: Any, numeric: Collection[str] = ()) -> Cells:
        """The columns under `numeric` may come as arrays, read with a decimal point."""
        file = self.file
        if not isinstance(file, Grid):
            return self._of_values(chunk)
        names = [self._names.get(name, "") for name in file.columns]
        cells = self._of_plain_lines(file, chunk, names, set(numeric))
        if cells is None:
            found, blank = list(file.rows(chunk)), [""] * len(names)
            faults = {n: row for n, (_, row) in enumerate(found) if isinstance(row, BadFile)}
            rows: Any = (blank if n in faults else row for n, (_, row) in enumerate(found))
            columns = dict(zip(names, zip(*rows, strict=True), strict=False))
            cells = Cells([line for line, _ in found], columns, faults)
        for name, value in file.partition.items():
            cells.columns.setdefault(self._names[name], [value or ""] * len(cells.lines))
        return cells

    @staticmethod
    def _of_plain_lines(
        file: Grid, chunk: Any, names: list[str], numeric: set[str]
    ) -> Cells | None:
        if not isinstance(file, Delimited) or not numeric:
            return None
        skipped = max(0, file.header_line + 1 - chunk.first)
        text, first = chunk.text.split("\n", skipped)[-1], chunk.first + skipped
        places = {place for place, name in enumerate(names) if name in numeric}
        if not text or not (
            columns := numbers.parse_lines(text, file.delimiter, len(names), places)
        ):
            return None
        if all(numbers.marks_that_fit(names[place]) for place in places):  # As pandas names them.
            for name, column in zip(names, columns, strict=True):
                if name not in numeric and name in map(folded, set(column)):
                    return None  # The header may be among the rows.
        return Cells(
            range(first, first + len(columns[0])), dict(zip(names, columns, strict=True)), {}
        )

    def _of_values(self, records: list[tuple[int, Any]]) -> Cells:
        rows, faults, known = [], {}, {*self._names, ""}
        for place, (_, values) in enumerate(records):
            if not isinstance(values, BadFile):
                values = self._fault_of(values, known) or self.file.partition | values
            if isinstance(values, BadFile):
                faults[place], values = values, {}
            rows.append(values)
        columns = {}
        for name in self._read:
            values, length = [row.get(name) for row in rows], self._lengths.get(name)
            spread = (
                zip(*(v or [None] * length for v in values), strict=True) if length else [values]
            )
            for index, entries in zip(self._indices(name), spread, strict=True):
                columns[self._names[name] + index] = [self._cell(name, entry) for entry in entries]
        return Cells([number for number, _ in records], columns, faults)

    def _fault_of(self, values: dict[str, Any], known: set[str]) -> BadFile | None:
        if new := values.keys() - known:
            return BadFile(f"has the field '{min(new)}', which the file's first records lack")
        for name, length in self._lengths.items():
            found = values.get(name)
            if found is not None and not (isinstance(found, list) and len(found) == length):
                count = len(found) if isinstance(found, list) else "no list of"
                return BadFile(f"has {count} numbers in '{name}', where others have {length}")
        return None

    def _cell(self, name: str, value: Any) -> str:
        if value is None or value != value:  # The second is NaN.
            return ""
        if isinstance(value, float):
            is_code = name in self._codes and not value.is_integer()
            return f"{value:.15g}" if is_code else repr(value).removesuffix(".0")
        if isinstance(value, UnreadableCell) and name not in self._unused:
            raise DataError(
                f"{self.path}: a value in the column '{name}' cannot be read ({value.reason}). "
                "Mend it, or list the column under ignore:"
            )
        if classes := self.file.classes.get(name):  # The Hub marks a hidden label as -1.
            return classes[value] if value in range(len(classes)) else ""
        if isinstance(value, UnreadableCell):
            return ""
        return str(value).strip() or EMPTY_STRING


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(e, int | float | Decimal | None) for e in value
    )
