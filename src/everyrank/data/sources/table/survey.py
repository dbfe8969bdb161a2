"""What has to be known of a whole table before its first row is stored."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from everyrank.data.sources.base import Reader
from everyrank.data.sources.table import numbers
from everyrank.data.sources.table.columns import Block, Columns
from everyrank.data.sources.table.parsed import ParsedBlocks
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.sheet import rows_of
from everyrank.utils.errors import DataError

MOST_CLASSES = 1000
_FEW_VALUES = 10
_FINEST_SHARE_OF_RANGE = 1e-4
_MOST_SCATTERED_CLASSES = 20
_MOST_CATEGORIES_ADVISED = 50


def _first_plain_number(columns: Columns, dataset: Table) -> tuple[str | None, str]:
    """Return the mark of the first number that can be read in only one way, and where it is.

    Without such a number, return where one stands that the mark would change.
    """
    sheet, doubtful = columns.sheet, ""
    names = columns.numbers + ([columns.label] if dataset.label_type == "number" else [])
    names = list(filter(None, names))  # A file to predict for may have no label.
    for line, cells in rows_of(sheet):
        for cell in filter(None, map(columns.by_name(cells).get, names)):
            if len(marks := numbers.marks_that_fit(cell)) == 1:
                return marks[0], f"{sheet.path}, line {line}: {cell}"
            if marks and ("," in cell or ("." in cell and sheet.delimiter == ";")):
                doubtful = doubtful or f"{sheet.path}, line {line}: {cell}"
    return None, doubtful


def decimal_mark(files: Iterable[Columns], dataset: Table) -> str:
    if dataset.decimal:
        return dataset.decimal
    found: dict[str | None, str] = {}
    for columns in files:
        if columns.sheet.decimal is None:
            mark, place = _first_plain_number(columns, dataset)
            found[mark] = found.get(mark) or place
    doubtful = found.pop(None, "")
    if len(found) > 1:
        raise DataError(
            f"{found['.']} has a decimal point, and {found[',']} has a decimal comma. "
            "Save all files of a dataset with the same decimal mark."
        )
    if doubtful and not found:
        raise DataError(
            f"{doubtful} can be read in two ways. Add decimal: '.' or decimal: ',' to the dataset."
        )
    return next(iter(found), None) or "."


def _listed(names: Iterable[str]) -> str:
    """Return a list to paste into a study file."""
    plain = (name if name.replace(" ", "").isalnum() else repr(name) for name in names)
    return f"[{', '.join(plain)}]"


class TextColumns:
    """Counts the cells that are not numbers, so that one message can name all such columns."""

    def __init__(self, dataset: Table) -> None:
        self._dataset, self._rows = dataset, 0
        self._text: Counter[str] = Counter()
        self._missing: Counter[str] = Counter()
        self._values: dict[str, set[str]] = {}

    def count_good_rows(self, rows: int) -> None:
        self._rows += rows

    def count_bad_row(self, columns: Columns, cells: list[str]) -> None:
        self._rows += 1
        for name, cell in columns.by_name(cells).items():
            if name not in columns.numbers:
                continue
            if columns.is_missing(cell):
                self._missing[name] += 1
            elif numbers.feature(cell, columns.decimal) is None:
                self._text[name] += 1
                if len(values := self._values.setdefault(name, set())) <= _MOST_CATEGORIES_ADVISED:
                    values.add(cell)

    def refuse(self, in_order: list[str]) -> None:
        dataset, text = self._dataset, self._text
        if not any(2 * text[name] > self._rows - self._missing[name] for name in text):
            return
        names = [name for name in in_order if 10 * text[name] > self._rows - self._missing[name]]
        few = [name for name in names if self._has_few_values(name)]
        many = [name for name in names if name not in few]
        counts = ", ".join(f"'{name}' (in {text[name]:,} of {self._rows:,} rows)" for name in names)
        advice = [f"categories: {_listed([*dataset.categories, *few])}  to use them"] if few else []
        advice += (
            [f"ignore: {_listed([*dataset.ignore, *many])}  to leave them out"] if many else []
        )
        message = (
            f"{dataset.source}: these columns hold text: {counts}.\n"
            f"Add  {', and  '.join(advice)}. "
            "Any column can go under either categories: or ignore:"
        )
        if gaps := [name for name in self._missing if name not in many and not dataset.missing]:
            message += (
                f"\nCells are missing in {_listed(gaps)}. Add  missing: mean  to fill them in."
            )
        raise DataError(message)

    def _has_few_values(self, name: str) -> bool:
        values = len(self._values[name])
        return values <= _MOST_CATEGORIES_ADVISED and 2 * values <= self._text[name]


class Survey:
    """The one pass over all rows. It finds their names and the range of their numbers."""

    def __init__(self, files: dict[str, Columns], reader: Reader) -> None:
        self.text_columns, self.blocks = TextColumns(reader.dataset), ParsedBlocks(reader.scratch)
        self.names: dict[str, Counter[str]] = defaultdict(Counter)
        """How often each value occurs, by its column."""
        first = next(iter(files.values()))
        self._lowest, self._highest = np.full((2, len(first.numbers)), np.nan)

        def parse(entry: tuple[str, Any]) -> tuple[str, Block, list[list[str]]]:
            return entry[0], *files[entry[0]].parse(*entry)

        pieces = ((file, piece) for file, columns in files.items() for piece in columns.pieces())
        for file, block, bad_rows in reader.map(parse, pieces, batch=2):
            if len(block.numbers):
                self._count(files[file], block, bad_rows)
                self.blocks.add(file, block)

    def _count(self, columns: Columns, block: Block, bad_rows: list[list[str]]) -> None:
        good = block.good
        self.text_columns.count_good_rows(len(good))
        for cells in bad_rows:
            self.text_columns.count_bad_row(columns, cells)
        for name, values in block.names.items():
            self.names[name].update(map(values.__getitem__, good))
        extremes = _extremes(block.numbers[good])
        self._lowest = np.fmin.reduce([self._lowest, *extremes])
        self._highest = np.fmax.reduce([self._highest, *extremes])

    @property
    def largest(self) -> np.ndarray:
        return np.fmax(-self._lowest, self._highest)

    def joined_by_float32(self) -> dict[int, tuple[int, int]]:
        """Return, for the columns where it matters, their distinct values and those in float32.

        It matters if float32's steps are over 1, or are coarse beside the column's whole range.
        """
        with np.errstate(over="ignore"):
            steps = np.spacing(self.largest.astype(np.float32))
        ranges = self._highest - self._lowest
        is_coarse = (ranges > 0) & (steps > np.minimum(1, _FINEST_SHARE_OF_RANGE * ranges))
        if not len(places := np.flatnonzero(is_coarse)):
            return {}
        values = np.concatenate([block.numbers[block.good][:, places] for _, block in self.blocks])
        distinct = (np.unique(column[~np.isnan(column)]) for column in values.T)
        counts = [(len(own), len(np.unique(own.astype(np.float32)))) for own in distinct]
        return {int(place): n for place, n in zip(places, counts, strict=True) if n[0] > n[1]}


def _extremes(values: np.ndarray) -> list[np.ndarray]:
    return [np.fmin.reduce(values), np.fmax.reduce(values)] if len(values) else []


def _look_like_measurements(labels: Counter[str]) -> bool:
    marks = [numbers.marks_that_fit(label) for label in labels]
    if 10 * sum(map(bool, marks)) < 9 * len(labels) or len(labels) <= 2:
        return False
    values = [numbers.number(label, m[0]) or 0 for label, m in zip(labels, marks, strict=True) if m]
    rarely_repeat = labels.total() < 2 * len(labels)
    if not all(float(value).is_integer() for value in values):
        return rarely_repeat or len(labels) > _FEW_VALUES
    is_numbering = min(values) in (0, 1) and max(values) - min(values) == len(values) - 1
    scattered = len(labels) > _MOST_SCATTERED_CLASSES and not is_numbering
    return scattered or (rarely_repeat and len(labels) > _FEW_VALUES)


def check_classes(labels: Counter[str], dataset: Table) -> None:
    found = f"{dataset.source}: the column '{dataset.label}' has {len(labels):,} different values"
    if dataset.label_type is None and _look_like_measurements(labels):
        raise DataError(
            f"{found} in {labels.total():,} rows, which look like measurements. Add  label_type: "
            "number  for regression, or  label_type: class  if each value is a class."
        )
    if len(labels) > MOST_CLASSES:
        raise DataError(
            f"{found}, and a label names one of at most {MOST_CLASSES} classes. "
            "Choose another with label:"
        )
