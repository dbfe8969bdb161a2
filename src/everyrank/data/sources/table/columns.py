"""Which columns of a file are numbers, dates, categories and the label, and how rows are parsed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from everyrank.data.sources.base import BadCell, Rejected
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.dates import looks_like_date
from everyrank.data.sources.records.base import find, tidy
from everyrank.data.sources.settings import MISSING_MARKERS
from everyrank.data.sources.split_keys import folder_level
from everyrank.data.sources.table import numbers, totals
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.table_file import EMPTY_STRING, Cells, TableFile
from everyrank.utils.errors import DataError, suggest

_MOST_CATEGORIES_ADVISED = 50


@dataclass
class Block:
    """Consecutive rows, by column. The values of a bad row mean nothing."""

    file: str
    lines: Sequence[int]
    numbers: np.ndarray
    """Rows by columns, in float64, with NaN where a cell is missing."""
    targets: np.ndarray | None = None
    """The labels, if they are numbers."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """The categories, classes, dates and what the split reads; empty where a cell is missing."""
    currencies: set[tuple[str, str]] = field(default_factory=set)
    """Each column with a sign that occurs in it."""
    called_total: list[int] = field(default_factory=list)
    passed_through: list[dict[str, str]] = field(default_factory=list)
    """In a file to predict for, each row's cells that the model does not read."""
    rejected: dict[int, Rejected] = field(default_factory=dict)

    @property
    def good(self) -> np.ndarray:
        return np.delete(np.arange(len(self.lines)), list(self.rejected))

    @property
    def with_targets(self) -> np.ndarray:
        return self.numbers if self.targets is None else np.c_[self.numbers, self.targets]


def as_setting(names: Iterable[str]) -> str:
    """Return a list to paste into a study file."""
    plain = (name if re.fullmatch(r"\w[\w ]*", name) else repr(name) for name in names)
    return f"[{', '.join(plain)}]"


class Columns:
    def __init__(
        self, table: TableFile, dataset: Table, labelled: bool, trained: Sequence[str] | None
    ) -> None:
        """`trained` are the numeric columns of a finished run, for which this file is read."""
        self.table, self._dataset, self._labelled = table, dataset, labelled
        header = self._header = tuple(table.as_written)
        is_absent = not labelled and find(dataset.label, header) is None
        self.label = "" if is_absent else self._named(dataset.label, "to predict")
        self.of_split = {
            name: self._named(name, "for the split")
            for name in dataset.split.columns
            if find(name, header)
            or not (
                trained is not None
                or (name == dataset.split.group_by and folder_level(name) is not None)
            )
        }
        """The columns that `group_by` and `order_by` name, by those names."""
        ignored = {
            self._named(n, "to ignore")
            for n in dataset.ignore
            if trained is None or find(n, header)
        }
        self.unused = [
            n for n in header if n not in {self.label, *ignored, *self.of_split.values()}
        ]
        """The columns that nothing accounts for."""
        if trained is None:
            self._take_own_features()
        else:
            self._take_features(trained, dataset.categories)
        features = {*self.numbers, *self.categories}
        self.unused = [name for name in self.unused if name not in features]
        self._passed = [name for name in header if name not in features and name != self.label]
        self.dates: set[str] = set()
        """Those of `numbers` that are written as dates."""
        self.decimal = "."
        self.believes_nulls = table.has_nulls and dataset.missing_values == MISSING_MARKERS
        """Whether a name such as `NA` is a name, since the file has nulls for what is missing."""
        self._missing = {
            "",
            EMPTY_STRING,
            *(marker.casefold() for marker in dataset.missing_values),
        }
        self._missing_fix = "add  missing: mean  to fill it in"
        if trained is not None:
            self._missing_fix = "fill it in, as the run has no value to put there"

    def _named(self, name: str, purpose: str) -> str:
        if (column := find(name, self._header)) is None:
            choices = suggest(name, self._header)
            raise DataError(f"{self.table.path}: has no column '{name}' {purpose}; {choices}")
        return column

    def _take_own_features(self) -> None:
        categories = {self._named(name, "for categories") for name in self._dataset.categories}
        if both := categories.intersection(self.of_split.values()):
            raise DataError(
                f"{self.table.path}: the split reads the column '{min(both)}', so it is not a "
                "feature. Take it out of categories:"
            )
        self.categories = [name for name in self.unused if name in categories]
        self.numbers = [n for n in self.unused if n not in categories | self.table.partitions]
        if not self.numbers + self.categories:
            raise DataError(
                f"{self.table.path}: has no column but the label. Add columns of numbers."
            )

    def _take_features(self, numeric: Sequence[str], categories: Sequence[str]) -> None:
        found = {name: find(name, self._header) for name in (*numeric, *categories)}
        if lacking := [repr(name) for name, column in found.items() if column is None]:
            raise DataError(
                f"{self.table.path}: lacks columns that the run was trained on: "
                f"{abridged(lacking, 10)}. It has {abridged(self._header, 20)}. Add or rename them."
            )
        self.numbers = [str(found[name]) for name in numeric]
        self.categories = [str(found[name]) for name in categories]

    def order_as(self, first: "Columns") -> None:
        if odd := {*first.numbers, *first.categories} ^ {*self.numbers, *self.categories}:
            raise DataError(
                f"{self.table.path}: its columns differ from those of {first.table.file.name} in "
                f"{abridged(sorted(odd), 10)}. Give every file the same columns."
            )
        self.numbers, self.categories = first.numbers, first.categories

    @property
    def numeric(self) -> list[str]:
        """The columns that are read as numbers, with the label if it is one."""
        has_targets = self._labelled and self._dataset.label_type == "number"
        return [name for name in self.numbers if name not in self.dates] + [
            self.label
        ] * has_targets

    def _is_missing(self, cell: str) -> bool:
        return tidy(cell).casefold() in self._missing

    def dates_among_numbers(self) -> set[str]:
        """Tell from the first rows, and refuse in one message all columns that hold other text."""
        cells = next((c for c in map(self.table.cells_in, self.table.chunks()) if c.lines), None)
        dates, texts, gaps = set(), {}, []
        for name in self.numbers if cells else ():
            column = [c for n, c in enumerate(cells.columns[name]) if n not in cells.faults]  # type: ignore[union-attr]
            others = [
                column[n]
                for n in np.flatnonzero(np.isnan(numbers.parse_column(column, self.decimal)))
            ]
            words = [tidy(cell) for cell in others if not self._is_missing(cell)]
            present = len(column) - len(others) + len(words)
            gaps += [name] * (present < len(column))
            if 2 * sum(map(looks_like_date, words)) > present:
                dates.add(name)
            elif 10 * len(words) > present:
                texts[name] = (words, present)
        if any(2 * len(words) > present for words, present in texts.values()):
            raise DataError(self._text_columns(texts, gaps))
        return dates

    def _text_columns(self, texts: dict[str, tuple[list[str], int]], gaps: list[str]) -> str:
        dataset = self._dataset
        few = [
            n
            for n, (words, _) in texts.items()
            if len(set(words)) <= min(_MOST_CATEGORIES_ADVISED, len(words) / 2)
        ]
        many = [name for name in texts if name not in few]
        advice = [f"categories: {as_setting([*dataset.categories, *few])}  to use them"] * bool(few)
        advice += [f"ignore: {as_setting([*dataset.ignore, *many])}  to leave them out"] * bool(
            many
        )
        listed = ", ".join(
            f"'{name}' (such as {words[0][:20]!r})" for name, (words, _) in texts.items()
        )
        gaps = [name for name in gaps if name not in many and not dataset.missing]
        lines = [
            f"{dataset.source}: these columns hold text: {listed}.",
            f"Add  {', and  '.join(advice)}. Any column can go under either categories: or ignore:",
        ]
        if gaps:
            lines.append(
                f"Cells are missing in {as_setting(gaps)}. Add  missing: mean  to fill them."
            )
        return "\n".join(lines)

    def parse(self, chunk: Any) -> Block:
        """This changes nothing, so a worker may do it."""
        file, is_plain = self.table.file, self.decimal == "."
        cells = self.table.cells_in(chunk, set(self.numbers) - self.dates if is_plain else ())
        block = Block(file.name, cells.lines, np.zeros((len(cells.lines), len(self.numbers))))
        if not cells.lines:
            return block
        for place, name in enumerate(self.numbers):
            if name in self.dates:
                self._add_dates(block, cells, name)
            else:
                block.numbers[:, place] = self._numbers(block, cells, name)
        for name in self.categories:
            block.names[name] = self._names(cells.columns[name], EMPTY_STRING)
            self._refuse_missing(cells, name, _empty_places(block.names[name]))
        for name in self.of_split.values():
            block.names[name] = self._names(cells.columns[name])
        if not self._labelled:
            names = [self.table.as_written[name] for name in self._passed]
            columns = (
                ["" if c == EMPTY_STRING else c.strip() for c in cells.columns[n]]
                for n in self._passed
            )
            block.passed_through = [
                dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)
            ]
        elif self._dataset.label_type == "number":
            block.targets = self._numbers(block, cells, self.label)
        else:
            block.names[self.label] = self._names(cells.columns[self.label])
            self._refuse_missing(cells, self.label, _empty_places(block.names[self.label]))
        block.called_total = totals.called_total(cells.columns)
        for place, fault in cells.faults.items():
            where = f"{file.name}, {file.unit} {cells.lines[place]}"
            block.rejected[place] = Rejected.of(where, fault)
        return block

    def _refuse_missing(self, cells: Cells, name: str, places: Iterable[int]) -> None:
        for place in () if self._dataset.missing and name != self.label else places:
            reason = f"has no value in column '{name}'; {self._missing_fix}"
            if name == self.label:
                marker = cells.columns[name][place].strip().replace(EMPTY_STRING, "")
                reason = "has no label" + f": '{marker}' is among missing_values" * bool(marker)
            cells.faults.setdefault(place, BadCell(reason, f"{name} empty"))

    def _refuse_unusable(self, cells: Cells, name: str, place: int, kind: str) -> None:
        cell = cells.columns[name][place].strip()[:40]
        reason = (
            f"'{cell}' in column '{name}' is not a usable {kind}; correct it, or list it under "
            "missing_values:, or the column under categories: or ignore:"
        )
        reason = f"its label '{cell}' is not a usable number" if name == self.label else reason
        cells.faults.setdefault(place, BadCell(reason, name))

    def _numbers(self, block: Block, cells: Cells, name: str) -> np.ndarray:
        values = column = cells.columns[name]
        if not isinstance(column, np.ndarray):
            values = numbers.parse_column(column, self.decimal)
            block.currencies |= {(name, sign) for sign in numbers.currencies_in(column, values)}
        gaps = np.flatnonzero(np.isnan(values)).tolist()
        unusable = {place for place in gaps if not self._is_missing(column[place])}
        # A marker such as -999 also stands for -999.0.
        markers = [value for m in self._missing if (value := numbers.number(m, ".")) is not None]
        values[np.isin(values, markers)] = np.nan
        for place in unusable:
            self._refuse_unusable(cells, name, place, "number")
        self._refuse_missing(cells, name, np.flatnonzero(np.isnan(values)).tolist())
        return values

    def _add_dates(self, block: Block, cells: Cells, name: str) -> None:
        """What they mean depends on the whole column."""
        texts = block.names[name] = [
            "" if self._is_missing(c) else tidy(c) for c in cells.columns[name]
        ]
        self._refuse_missing(cells, name, _empty_places(texts))
        for place, text in enumerate(texts):
            if text and not (self._dataset.date_format or looks_like_date(text)):
                self._refuse_unusable(cells, name, place, "date")

    def _names(self, cells: Sequence[str], empty_string: str = "") -> list[str]:
        def as_name(cell: str) -> str:
            if self._is_missing(cell) and not self.believes_nulls:
                return ""
            return empty_string if cell == EMPTY_STRING else tidy(cell)

        names = {cell: as_name(cell) for cell in set(cells)}
        return [names[cell] for cell in cells]


def _empty_places(names: list[str]) -> list[int]:
    return [] if all(names) else [place for place, name in enumerate(names) if not name]
