"""Rows of cells, as in CSV files and workbooks: the one rule for headers, titles and empty rows."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from statistics import mode
from typing import Any, NamedTuple

from everyrank.data.sources.parts import EVERY_RECORD
from everyrank.data.sources.records.base import RecordFile, Records, folded, names_any, tidy
from everyrank.utils.errors import BadFile

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""
TOP_ROWS = 200
"""How far down the header is looked for."""


class Header(NamedTuple):
    """Candidates compare by how well they fit."""

    is_named: bool
    """Whether it has one of the names that were looked for."""
    fit: tuple[int, ...]
    line: int
    cells: list[str]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell.strip())


def _is_title(row: Row, later: Row, top: list[Row]) -> bool:
    """A title with a comma may hold a wanted name too, as in `Churn, by customer`."""
    widths = {line: _width(cells) for line, cells in top if _filled(cells)}
    is_set_apart = not {row[0] + 1, later[0] - 1} & widths.keys() and later[0] + 1 in widths
    usual = mode(width for width in widths.values() if width > 1)
    return is_set_apart or widths[row[0]] != usual == widths[later[0]]


def find_header(top: list[Row], wanted: Collection[str]) -> Header:
    """The header is the first row with a wanted name, or else the first of the usual width."""
    wide = [row for row in top if _filled(row[1]) > 1]
    width = mode([len(cells) for _, cells in wide] or [1])
    if named := [row for row in wide if names_any(row[1], wanted)]:
        line, cells = named[len(named) == 2 and _is_title(named[0], named[1], top)]
        return Header(True, (True, -named[0][0], names_any(cells, wanted)), line, cells)
    for line, cells in top:
        if count := names_any(cells, wanted):
            return Header(True, (False, -line, count), line, cells)
    usual = [row for row in wide if len(row[1]) == width]
    line, cells = next(iter(usual or [row for row in top if _filled(row[1])]), (0, []))
    return Header(False, (len(usual),), line, cells)


class Grid(RecordFile):
    top: list[Row]

    def _take_header(self, top: list[Row], header: Header, names: Sequence[str] | None) -> None:
        """With `names` there is no header. If they are empty, the columns count from 1."""
        self.top, self.header_line, self._has_header = top, header.line, names is None
        self.columns = list(map(tidy, header.cells if names is None else names))
        if names is not None:
            self.columns = self.columns or [str(n + 1) for n in range(len(header.cells))]
            rows = (line for line, cells in top if len(cells) > 1 or len(self.columns) == 1)
            self.header_line = next(rows, 1) - 1
        while self.columns and not self.columns[-1]:
            self.columns.pop()
        self._folded = list(map(folded, self.columns))

    @abstractmethod
    def chunks(self) -> Iterator[Any]:
        """Yield the file in parts, which any process may pass to `rows`, in any order."""

    @abstractmethod
    def _cut(self, chunk: Any) -> Iterator[Row]: ...

    def repeats_header(self, cells: Sequence[str]) -> bool:
        return self._has_header and list(map(folded, cells)) == self._folded

    def rows(self, chunk: Any, of_texts: bool = False) -> Iterator[tuple[int, list[str] | BadFile]]:
        """Pass over titles, empty rows, comments, and the headers of files that were joined."""
        width, start = len(self.columns), "".join(self._folded[:1]).partition(" ")[0]
        for line, cells in self._cut(chunk):
            first = cells[0] if cells else ""
            if line <= self.header_line or not (first.strip() or _filled(cells)):
                continue
            fits = len(cells) == width or (len(cells) > width and not _filled(cells[width:]))
            may_be_comment = width > 1 and not (fits and of_texts)  # Markdown starts with # too.
            if may_be_comment and first.startswith("#") and _is_comment(cells, fits):
                continue
            if not fits:
                yield line, BadFile(f"has {len(cells)} cells where the header names {width}")
            elif not (
                width > 1 and start in first.casefold() and self.repeats_header(cells[:width])
            ):
                yield line, cells if len(cells) == width else cells[:width]

    def records(self, places: range = EVERY_RECORD, columns: Collection[str] = ()) -> Records:
        for chunk in self.chunks():
            for line, row in self.rows(chunk, of_texts=True):
                is_bad = isinstance(row, BadFile)
                yield line, row if is_bad else dict(zip(self.columns, row, strict=True))  # type: ignore[arg-type,misc]


def _is_comment(cells: list[str], fits: bool) -> bool:
    """A row may start with `#1` or a hashtag."""
    return len(cells) == 1 or (cells[0].startswith("# ") and not (fits and _filled(cells) > 1))
