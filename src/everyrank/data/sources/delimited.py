"""The rows of a delimited text file, none of which may vanish behind a stray quote."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from everyrank.utils.errors import DataError
from everyrank.utils.text import TextOpener

DELIMITERS = ",;\t|"
Quotes = Literal["auto", "always", "never"]
Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

_FIRST_LINES = 50
_NUMERIC = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


class Lines(NamedTuple):
    """Whole rows, as text."""

    first: int
    text: str


def _reader(lines: Iterator[str], delimiter: str, quotes: Quotes, strict: bool = False) -> Any:
    quoting: Any = csv.QUOTE_NONE if quotes == "never" else csv.QUOTE_MINIMAL
    return csv.reader(
        lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting, strict=strict
    )


def _numbers_among(cells: list[str]) -> list[bool]:
    return [bool(_NUMERIC.fullmatch(cell.strip())) for cell in cells]


def _look_like_rows(lines: list[str], delimiter: str, neighbours: list[list[str]]) -> bool:
    """Whether most lines inside a quoted cell have the cells of its first line or a known row."""
    opening, *inside = [line.replace('"', "").split(delimiter) for line in lines if line.strip()]
    known = [_numbers_among(cells) for cells in (opening, *neighbours) if len(cells) > 1]

    def is_row(shape: list[bool]) -> bool:
        # Any number will do: a header has none, and a row with missing values has fewer.
        alike = (row for row in known if len(row) == len(shape))
        if any(row == shape or any(shape) for row in alike):
            return True
        # Delimiters in a row's text make it wider, and leave its numbers.
        return any(len(shape) > len(row) and sum(shape) == sum(row) > 1 for row in known)

    return 2 * sum(is_row(_numbers_among(cells)) for cells in inside) >= len(inside) > 0


class Delimited:
    def __init__(self, path: Path, texts: TextOpener, quotes: Quotes = "auto") -> None:
        self.path, self._texts, self._quotes = path, texts, quotes
        self.long_rows: set[int] = set()
        """The lines, of those read so far, that start a row of several lines."""

    def _lines(self) -> Iterator[str]:
        try:
            with self._texts.open(self.path) as file:
                yield from file
        except OSError as error:
            raise DataError(f"{self.path}: cannot be read ({error.strerror}).") from error

    def first_rows(self, delimiter: str) -> list[Row]:
        """Return the top of the file as a delimiter would cut it, each row with its last line."""
        top = io.StringIO("".join(itertools.islice(self._lines(), _FIRST_LINES)))
        csv.field_size_limit(max(csv.field_size_limit(), len(top.getvalue())))
        reader = _reader(top, delimiter, self._quotes)
        return [(reader.line_num, cells) for cells in reader]

    def likeliest_delimiter(self) -> str:
        """For a file whose header is not known: the one that cuts most lines alike."""

        def fit(delimiter: str) -> tuple[int, bool]:
            widths = [len(cells) for _, cells in self.first_rows(delimiter) if len(cells) > 1]
            # Between equals, the comma is the one that may be a decimal mark.
            return max(map(widths.count, widths), default=0), delimiter != ","

        return max(DELIMITERS, key=fit)

    def rows(self, delimiter: str, after: int = 0) -> Iterator[Row]:
        """Yield the rows after a line. Those up to it are checked too: a header can hide rows."""
        for piece in self.pieces(delimiter, _FIRST_LINES):
            yield from (row for row in self.rows_in(piece, delimiter) if row[0] > after)

    def pieces(self, delimiter: str, lines: int) -> Iterator[Lines]:
        """Cut the file between rows, after about this many lines, and check its quotes."""
        remaining, line, before = self._lines(), 1, list[str]()
        while some := list(itertools.islice(remaining, lines)):
            if self._quotes != "never" and '"' in "".join(some):
                before = self._complete(some, remaining, delimiter, line, before)
            else:  # Every line is a row.
                _, before = next(self.rows_in(Lines(line + len(some) - 1, some[-1]), delimiter))
            yield Lines(line, "".join(some))
            line += len(some)

    def rows_in(self, piece: Lines, delimiter: str) -> Iterator[Row]:
        """Any process may do this, for the pieces in any order."""
        reader, line = _reader(io.StringIO(piece.text), delimiter, self._quotes), piece.first
        try:
            for cells in reader:
                yield line, cells
                line = piece.first + reader.line_num
        except csv.Error as error:
            raise self._stray_quote(line, f"does not close properly ({error})") from error

    def plain_lines(self, piece: Lines, delimiter: str, width: int) -> list[str] | None:
        """Return the lines, if cutting each at the delimiter gives a row of `rows_in` this wide."""
        text = piece.text.removesuffix("\n")
        if '"' in text or (" " in text and re.search(f"(?m)(^|[{delimiter}]) ", text)):
            return None
        lines = text.split("\n")
        widths = {line.count(delimiter) + 1 for line in lines}
        if widths != {width} or not all(lines) or max(map(len, lines)) > csv.field_size_limit():
            return None
        return lines

    def _complete(
        self, some: list[str], more: Iterator[str], delimiter: str, line: int, before: list[str]
    ) -> list[str]:
        """Extend `some` lines to the end of their last row, and return that row."""

        def further_lines() -> Iterator[str]:
            for text in more:
                some.append(text)
                yield text

        reader, done = _reader(itertools.chain(some, further_lines()), delimiter, self._quotes), 0
        try:
            while done < len(some):
                cells = next(reader)
                if reader.line_num > done + 1:
                    taken = some[done : reader.line_num]
                    self._check_quote(taken, delimiter, line + done, [before, cells])
                    self.long_rows.add(line + done)
                done, before = reader.line_num, cells
        except csv.Error as error:
            raise self._stray_quote(line + done, f"does not close properly ({error})") from error
        return before

    def _check_quote(
        self, lines: list[str], delimiter: str, line: int, neighbours: list[list[str]]
    ) -> None:
        # Only a row of several lines is held to the strict rules, since only it can hide others.
        next(_reader(iter(lines), delimiter, self._quotes, strict=True))
        if self._quotes == "auto" and _look_like_rows(lines, delimiter, neighbours):
            raise self._stray_quote(
                line,
                f"closes only on line {line + len(lines) - 1}, and would take in lines that "
                "look like rows",
                " If the cell does span those lines, add  quotes: always",
            )

    def _stray_quote(self, line: int, fault: str, more: str = "") -> DataError:
        return DataError(
            f"{self.path}, line {line}: a quote opens in this row and {fault}. Close or remove it. "
            f"If a table's quotes are ordinary characters, give it  quotes: never .{more}"
        )
