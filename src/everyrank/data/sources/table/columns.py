"""Which columns of a file are numbers, categories and the label, and how a row is read."""

import math
from typing import NamedTuple

from everyrank.data.sources.table import numbers
from everyrank.data.sources.table.names import find
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.sheet import Sheet
from everyrank.utils.errors import BadFile, DataError, suggest


class Values(NamedTuple):
    numbers: list[float]
    """NaN where a cell is missing."""
    categories: list[str]
    """Empty where a cell is missing."""
    label: str | float
    ignored: dict[str, str]


class Columns:
    def __init__(self, sheet: Sheet, dataset: Table, labelled: bool = True) -> None:
        self.sheet, self._dataset, self._labelled = sheet, dataset, labelled
        named = [name for name in sheet.header if name]
        if twice := {name for name in named if named.count(name) > 1}:
            raise DataError(f"{sheet.path}: two columns are called '{min(twice)}'. Rename one.")
        is_absent = not labelled and find(dataset.label, sheet.header) is None
        self.label = "" if is_absent else self._named(dataset.label, "to predict")
        ignored = {self._named(name, "to ignore") for name in dataset.ignore}
        categories = {self._named(name, "for categories") for name in dataset.categories}
        used = [name for name in named if name not in {self.label, *ignored}]
        if not used:
            raise DataError(f"{sheet.path}: has no column but the label. Add columns of numbers.")
        self.numbers = [name for name in used if name not in categories]
        self.categories = [name for name in used if name in categories]
        self.ignored = [name for name in named if name in ignored]
        self.decimal, self.missing_fix = ".", "add  missing: mean  to fill it in"
        self._width = max(place for place, name in enumerate(sheet.header) if name) + 1
        self._missing = {"", *(marker.casefold() for marker in dataset.missing_values)}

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

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not any(cells[self._width :])

    def by_name(self, cells: list[str]) -> dict[str, str]:
        return dict(zip(self.sheet.header, cells, strict=False))

    def parse(self, cells: list[str]) -> Values:
        if not self.fits(cells):
            raise BadFile(f"has {len(cells)} cells where the header names {self._width}")
        row = self.by_name(cells)
        return Values(
            [self._number(name, row[name]) for name in self.numbers],
            [self._category(name, row[name]) for name in self.categories],
            self._label(row[self.label]) if self._labelled else self._any_label,
            {} if self._labelled else {name: row[name] for name in self.ignored},
        )

    @property
    def _any_label(self) -> str | float:
        return 0.0 if self._dataset.label_type == "number" else ""

    def _allow_missing(self, name: str) -> None:
        if not self._dataset.missing:
            raise BadFile(f"has no value in column '{name}'; {self.missing_fix}")

    def _number(self, name: str, cell: str) -> float:
        if self.is_missing(cell):
            self._allow_missing(name)
            return math.nan
        if (value := numbers.feature(cell, self.decimal)) is None:
            raise BadFile(
                f"'{cell[:40]}' in column '{name}' is not a usable number; correct it, or list "
                "it under missing_values:, or the column under categories: or ignore:"
            )
        return value

    def _category(self, name: str, cell: str) -> str:
        if self.is_missing(cell):
            self._allow_missing(name)
            return ""
        return self._one_spelling(cell)

    def _label(self, cell: str) -> str | float:
        if self.is_missing(cell):
            raise BadFile("has no label" + (f": '{cell}' is among missing_values" if cell else ""))
        if self._dataset.label_type != "number":
            return self._one_spelling(cell)
        if (value := numbers.feature(cell, self.decimal)) is None:
            raise BadFile(f"its label '{cell[:40]}' is not a usable number")
        return value

    def _one_spelling(self, cell: str) -> str:
        """Make 1 and 1.0 the same value."""
        value = numbers.number(cell, self.decimal)
        return cell if value is None else f"{value:.15g}"
