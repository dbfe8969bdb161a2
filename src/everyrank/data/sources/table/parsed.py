"""Parses a table once, keeps it on disk, and finds what depends on all of its rows."""

import itertools
import pickle
import re
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import numpy as np

from everyrank.data.sources import dates
from everyrank.data.sources.base import Reader, Rejected
from everyrank.data.sources.records.delimited import Delimited
from everyrank.data.sources.table import numbers, totals
from everyrank.data.sources.table.columns import Block, Columns
from everyrank.utils.errors import DataError

_FINEST_SHARE_OF_RANGE = 1e-4
_HUNDREDS = re.compile(r"[1-9]\d\d")
_DOLLARS_OR_POUNDS = re.compile(r"[-( ]*[$\xa3]")


def _first_plain_number(columns: Columns) -> tuple[str | None, str]:
    """Return the mark of the first number that can be read in only one way, and where it is.

    Without such a number, return where one stands that the mark would change.
    """
    table, doubtful = columns.table, ""
    assert isinstance(table.file, Delimited)
    delimiter = table.file.delimiter
    for chunk in table.chunks():
        if not any(mark in chunk.text for mark in ('."' if delimiter == "," else ".,")):
            continue
        cells = table.cells_in(chunk)
        for name in columns.numeric if cells.lines else ():
            # Beside 921, a 2.661 may well be in the thousands.
            has_hundreds = delimiter != "," and any(map(_HUNDREDS.fullmatch, cells.columns[name]))
            for line, cell in zip(cells.lines, cells.columns[name], strict=True):
                if ("." in cell or "," in cell) and (marks := numbers.marks_that_fit(cell)):
                    place = f"{table.path}, line {line}: {cell}"
                    if len(marks) == 1:
                        return marks[0], place
                    has_odd_comma = "," in cell and not _DOLLARS_OR_POUNDS.match(cell)
                    doubtful = doubtful or place * (
                        has_odd_comma or delimiter == ";" or (has_hundreds and "." in cell)
                    )
    return None, doubtful


def set_decimal_mark(files: Iterable[Columns], given: str | None) -> None:
    """It is one choice for all CSV files."""
    files = [columns for columns in files if isinstance(columns.table.file, Delimited)]
    found: dict[str | None, str] = {}
    for mark, place in () if given else map(_first_plain_number, files):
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
    for columns in files:
        columns.decimal = given or next(iter(found), None) or "."


class ParsedTable:
    """`date_orders` are those of a finished run, by the place of each column of dates."""

    def __init__(
        self, files: dict[str, Columns], reader: Reader, date_orders: dict[int, str]
    ) -> None:
        self._files, self._first, self._source = (
            files,
            next(iter(files.values())),
            reader.dataset.source,
        )
        self._store = tempfile.TemporaryFile(dir=reader.scratch)  # noqa: SIM115
        weakref.finalize(self, self._store.close)
        self._offsets: dict[str, list[int]] = defaultdict(list)
        self.rows = Counter[str]()
        """By file."""
        chunks = ((name, chunk) for name, own in files.items() for chunk in own.table.chunks())
        currencies: set[tuple[str, str]] = set()
        for block in reader.map(lambda entry: files[entry[0]].parse(entry[1]), chunks, batch=1):
            if block.lines:
                self._offsets[block.file].append(self._store.tell())
                self.rows[block.file] += len(block.lines)
                currencies |= block.currencies
                pickle.dump(block, self._store, pickle.HIGHEST_PROTOCOL)
        self._refuse_mixed(currencies)
        self._totals: dict[str, set[int]] = defaultdict(set)
        self._days: dict[int, dict[str, float]] = {}
        self._totals |= {name: totals.total_lines(self.blocks([name])) for name in self.rows}
        self.date_orders = self._read_dates(reader.dataset.date_format, date_orders)
        self.names: dict[str, Counter[str]] = defaultdict(Counter)
        """How often each class, category and group occurs, by its column."""
        self._lowest, self._highest = np.full((2, len(self._first.numbers)), np.nan)
        for block in self.blocks():
            good = block.good
            for name, values in block.names.items():
                self.names[name].update(map(values.__getitem__, good.tolist()))
            self._lowest = np.fmin.reduce(np.r_[[self._lowest], block.numbers[good]])
            self._highest = np.fmax.reduce(np.r_[[self._highest], block.numbers[good]])

    def _refuse_mixed(self, currencies: set[tuple[str, str]]) -> None:
        for (name, sign), (other_name, other) in itertools.pairwise(sorted(currencies)):
            if name == other_name:
                raise DataError(
                    f"{self._source}: the column '{name}' has amounts in {sign} and in {other}. "
                    "Convert them to one currency, or list the column under ignore:"
                )

    def _read_dates(self, date_format: str | None, known: dict[int, str]) -> dict[int, str]:
        texts = {
            n: dict[str, None]()
            for n, name in enumerate(self._first.numbers)
            if name in self._first.dates
        }
        for block in self.blocks() if texts else ():
            for place, own in texts.items():
                cells = block.names[self._files[block.file].numbers[place]]
                own.update(dict.fromkeys(filter(None, map(cells.__getitem__, block.good))))
        days, orders = {}, {}
        for place, own in texts.items():
            try:
                orders[place], days[place] = dates.in_days(list(own), date_format, known.get(place))
            except DataError as error:
                raise DataError(
                    f"{self._source}: in the column '{self._first.numbers[place]}', {error} Give "
                    "the format, as in  date_format: '%d/%m/%Y' , or list the column under ignore:"
                ) from error
        self._days = days
        return orders

    def blocks(self, files: Collection[str] | None = None) -> Iterator[Block]:
        for name in self.rows if files is None else files:
            columns = self._files[name]
            for offset in self._offsets[name]:
                self._store.seek(offset)
                block: Block = pickle.load(self._store)  # Our own temporary file, without a name.
                for place, days in self._days.items():
                    texts = block.names.pop(columns.numbers[place])
                    block.numbers[:, place] = [days.get(text, np.nan) for text in texts]
                for line in self._totals[name]:
                    with suppress(ValueError):
                        where = f"{name}, {columns.table.file.unit} {line}"
                        reason = "sums up other rows, so it is no sample"
                        block.rejected[block.lines.index(line)] = Rejected(
                            where, reason, fails=False
                        )
                yield block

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
        values = np.concatenate([block.numbers[block.good][:, places] for block in self.blocks()])
        distinct = (np.unique(column[~np.isnan(column)]) for column in values.T)
        counts = [(len(own), len(np.unique(own.astype(np.float32)))) for own in distinct]
        return {int(place): n for place, n in zip(places, counts, strict=True) if n[0] > n[1]}
