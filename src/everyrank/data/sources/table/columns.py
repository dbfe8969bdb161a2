"""Which columns of a file are numbers, categories and the label, and how its rows are parsed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from everyrank.data.sources.base import BadCell, Rejected
from everyrank.data.sources.settings import MISSING_MARKERS
from everyrank.data.sources.split_keys import folder_level
from everyrank.data.sources.table import numbers
from everyrank.data.sources.table.names import find
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.sheet import EMPTY_STRING, ParquetSheet, Sheet
from everyrank.utils.errors import BadFile, DataError, suggest

_ROWS_AT_ONCE, _FEWEST_ROWS_AT_ONCE, _CELLS_AT_ONCE = 2048, 128, 1 << 19
Faults = dict[int, BadFile]
"""The first fault of each bad row, by its place in a block."""


@dataclass
class Block:
    """Consecutive rows, by column. The values of a bad row mean nothing."""

    numbers: np.ndarray
    """Rows by columns, in float64, with NaN where a cell is missing."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """The categories, the classes and what the split reads; empty where a cell is missing."""
    targets: list[float] = field(default_factory=list)
    """The labels, if they are numbers."""
    passed_through: list[dict[str, str]] = field(default_factory=list)
    """In a file to predict for, each row's cells that the model does not read."""
    rejected: dict[int, Rejected] = field(default_factory=dict)
    """The bad rows, by their places in the block."""

    @property
    def good(self) -> list[int]:
        return [place for place in range(len(self.numbers)) if place not in self.rejected]


class Columns:
    def __init__(
        self, sheet: Sheet, dataset: Table, labelled: bool = True, is_new_data: bool = False
    ) -> None:
        self.sheet, self._dataset, self._labelled = sheet, dataset, labelled
        named = [name for name in sheet.header if name]
        if len(set(named)) < len(named):
            twice = min(name for name in named if named.count(name) > 1)
            raise DataError(f"{sheet.path}: two columns are called '{twice}'. Rename one.")
        is_absent = not labelled and find(dataset.label, sheet.header) is None
        self.label = "" if is_absent else self._named(dataset.label, "to predict")
        self.of_split = {
            name: self._named(name, "for the split")
            for name in dataset.split.columns
            if find(name, sheet.header) or not (is_new_data or self._is_folder_level(name))
        }
        """The columns that `group_by` and `order_by` name, by those names."""
        ignored = {self._named(name, "to ignore") for name in dataset.ignore}
        categories = {self._named(name, "for categories") for name in dataset.categories}
        if both := categories.intersection(self.of_split.values()):
            raise DataError(
                f"{sheet.path}: the split reads the column '{min(both)}', so it is not a feature. "
                "Take it out of categories:"
            )
        ignored.update(self.of_split.values())
        self.unused_partitions = sorted(sheet.partitions - {self.label, *ignored, *categories})
        ignored.update(self.unused_partitions)
        used = [name for name in named if name not in {self.label, *ignored}]
        if not used:
            raise DataError(f"{sheet.path}: has no column but the label. Add columns of numbers.")
        self.numbers = [name for name in used if name not in categories]
        self.categories = [name for name in used if name in categories]
        self.ignored = [name for name in named if name in ignored]
        self.decimal, self.missing_fix = ".", "add  missing: mean  to fill it in"
        self.believes_nulls = isinstance(sheet, ParquetSheet)
        """Whether a name such as `NA` is a name, since the file has nulls for what is missing."""
        self.believes_nulls &= dataset.missing_values == MISSING_MARKERS
        self._places = {name: place for place, name in enumerate(sheet.header) if name}
        self._width = max(self._places.values()) + 1
        self._missing = {"", *(marker.casefold() for marker in dataset.missing_values)}
        self._missing |= {EMPTY_STRING} if isinstance(sheet, ParquetSheet) else set()

    def _is_folder_level(self, name: str) -> bool:
        return name == self._dataset.split.group_by and folder_level(name) is not None

    def _named(self, name: str, purpose: str) -> str:
        if (column := find(name, self.sheet.header)) is None:
            choices = suggest(name, filter(None, self.sheet.header))
            raise DataError(f"{self.sheet.path}: has no column '{name}' {purpose}; {choices}")
        return column

    def order_as(self, first: "Columns") -> None:
        if odd := {*first.numbers, *first.categories} ^ {*self.numbers, *self.categories}:
            raise DataError(
                f"{self.sheet.path}: its columns differ from the other files' in "
                f"{', '.join(sorted(odd))}. Give every file the same columns."
            )
        self.numbers, self.categories = first.numbers, first.categories

    def is_missing(self, cell: str) -> bool:
        return cell.casefold() in self._missing

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not any(cells[self._width :])

    def by_name(self, cells: list[str]) -> dict[str, str]:
        return dict(zip(self.sheet.header, cells, strict=False))

    def _passed_through(self, cells: Sequence[str]) -> dict[str, str]:
        """Return the cells that the model does not read, under their names as the file has them."""
        found = {self.sheet.as_written[name]: cells[self._places[name]] for name in self.ignored}
        return {name: "" if cell == EMPTY_STRING else cell for name, cell in found.items()}

    def pieces(self) -> Iterator[Any]:
        """Yield the file's rows, some at a time, for `parse`."""
        rows = max(_FEWEST_ROWS_AT_ONCE, _CELLS_AT_ONCE // self._width)
        return self.sheet.pieces(min(rows, _ROWS_AT_ONCE))

    def parse(self, file: str, piece: Any) -> tuple[Block, list[list[str]]]:
        """Also return the rows that have a bad cell. This changes nothing: a worker may do it."""
        lines, table, misfits = self._by_column(piece)
        faults = {
            place: BadFile(self.sheet.misfit(cells, self._width))
            for place, cells in misfits.items()
        }
        block = Block(np.empty((len(lines), len(self.numbers))))
        if not lines:
            return block, []
        columns = dict(zip(self.sheet.header, table, strict=False))
        for place, name in enumerate(self.numbers):
            block.numbers[:, place] = self._numbers(faults, name, columns[name])
        for name in self.categories:
            block.names[name] = self._names(name, columns[name])
            self._refuse_missing(faults, name, _empty_places(block.names[name]))
        for name in self.of_split.values():
            block.names[name] = self._names(name, columns[name], may_be_blank=False)
        if self._labelled:
            self._add_labels(block, faults, columns[self.label])
        else:
            block.passed_through = list(map(self._passed_through, zip(*table, strict=True)))
        for place, fault in faults.items():
            where = f"{file}, {self.sheet.place} {lines[place]}"
            block.rejected[place] = Rejected.of(where, fault)
        bad = (place for place in faults if place not in misfits)
        return block, [[str(own[place]) for own in table] for place in bad]

    def _plain_number_places(self) -> set[int]:
        """Return the columns that any parser of floats can read: no number there means missing."""
        if self.decimal != "." or any(map(numbers.marks_that_fit, self._missing)):
            return set()
        return {self._places[name] for name in self.numbers}

    def _by_column(self, piece: Any) -> tuple[Sequence[int], Sequence[Any], dict[int, list[str]]]:
        """Return the rows' lines, their cells by column, and by place the rows that do not fit."""
        table = self.sheet.columns_in(piece, self._plain_number_places())
        if table and not any(map(any, table[self._width :])):
            return range(piece.first, piece.first + len(table[0])), table, {}
        rows = list(self.sheet.rows_in(piece))
        misfits = {place: cells for place, (_, cells) in enumerate(rows) if not self._fits(cells)}
        zeros = ["0"] * self._width
        fitting = (zeros if place in misfits else cells for place, (_, cells) in enumerate(rows))
        return [line for line, _ in rows], list(zip(*fitting, strict=False)), misfits

    def _refuse_missing(self, faults: Faults, name: str, places: list[int]) -> None:
        for place in () if self._dataset.missing else places:
            fault = BadCell(f"has no value in column '{name}'; {self.missing_fix}", f"{name} empty")
            faults.setdefault(place, fault)

    def _parsed(self, cells: Sequence[str]) -> tuple[np.ndarray, list[int], list[int]]:
        """Return a column's numbers, and the places of its missing and of its unusable cells."""
        values = numbers.parse_column(cells, self.decimal, self._missing)
        gaps = np.flatnonzero(np.isnan(values)).tolist()
        missing = [place for place in gaps if self.is_missing(cells[place])]
        return values, missing, sorted(set(gaps).difference(missing))

    def _numbers(self, faults: Faults, name: str, cells: numbers.Column) -> np.ndarray:
        if isinstance(cells, np.ndarray):
            return cells
        values, missing, unusable = self._parsed(cells)
        self._refuse_missing(faults, name, missing)
        for place in unusable:
            reason = (
                f"'{cells[place][:40]}' in column '{name}' is not a usable number; correct it, or "
                "list it under missing_values:, or the column under categories: or ignore:"
            )
            faults.setdefault(place, BadCell(reason, name))
        return values

    def _names(self, name: str, cells: Sequence[str], may_be_blank: bool = True) -> list[str]:
        def as_name(cell: str) -> str:
            if self.is_missing(cell) and not self.believes_nulls:
                return ""
            if self.sheet.types.get(name) == "float" and cell:
                return cell.removesuffix(".0") if cell.endswith(".0") else f"{float(cell):.15g}"
            return cell if may_be_blank or cell != EMPTY_STRING else ""

        names = {cell: as_name(cell) for cell in set(cells)}
        return [names[cell] for cell in cells]

    def _add_labels(self, block: Block, faults: Faults, cells: Sequence[str]) -> None:
        unusable: list[int] = []
        if self._dataset.label_type == "number":
            values, missing, unusable = self._parsed(cells)
            block.targets = values.tolist()
        else:
            block.names[self.label] = self._names(self.label, cells, may_be_blank=False)
            missing = _empty_places(block.names[self.label])
        for place in missing:
            is_marked = cells[place] not in ("", EMPTY_STRING)
            reason = "has no label" + f": '{cells[place]}' is among missing_values" * is_marked
            faults.setdefault(place, BadCell(reason, f"{self.label} empty"))
        for place in unusable:
            reason = f"its label '{cells[place][:40]}' is not a usable number"
            faults.setdefault(place, BadCell(reason, self.label))


def _empty_places(names: list[str]) -> list[int]:
    return [place for place, name in enumerate(names) if not name]
