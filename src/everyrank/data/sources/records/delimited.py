"""CSV and TSV, in which no row may vanish behind a stray quote.

pandas' reader is not used: it pads short rows, renames repeated columns, takes a surplus cell for
an index and drops stray quotes, all without a word, and gives no line numbers.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from everyrank.data.sources.base import Reader
from everyrank.data.sources.records.grid import TOP_ROWS, Grid, Header, Row, find_header
from everyrank.utils.errors import DataError
from everyrank.utils.text import too_long

MOST_CELLS = 1_000_000
_DELIMITERS = ";\t|,"  # Between equals the comma loses, since it may be a decimal mark.
_NO_DELIMITER = "\x1f"
_NUMERIC = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")


class Lines(NamedTuple):
    """Whole rows, as text."""

    first: int
    text: str


def _lines(text: str) -> Iterator[str]:
    """`str.splitlines` would cut at form feeds and the like too."""
    return (line + "\n" for line in text.split("\n")[:-1])


class Delimited(Grid):
    unit = "line"

    def __init__(
        self,
        reader: Reader,
        name: str,
        path: Path,
        wanted: Collection[str],
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(reader, name, path)
        self._quotes, self._longest = reader.dataset.quotes, reader.dataset.limits.longest_line
        self.long_rows: dict[int, None] = {}
        """The lines, of those read so far, that start a row of several lines."""
        csv.field_size_limit(2**31 - 1)
        start = next(self._runs(), Lines(1, "")).text
        self.delimiter, self._skips_spaces = _NO_DELIMITER, True

        def attempt(delimiter: str) -> tuple[Header, str, list[Row]]:
            self.delimiter = delimiter
            top = list(itertools.islice(self._parse(_lines(start), 1, strict=False), TOP_ROWS))
            return find_header(top, wanted if names is None else ()), delimiter, top

        attempts = map(attempt, [_NO_DELIMITER, *_DELIMITERS])
        header, self.delimiter, top = max(attempts, key=lambda found: found[0][:2])
        # A space after a delimiter belongs to the cell, unless the header has such spaces too.
        line = next(itertools.islice(_lines(start), max(0, header.line - 1), None), "")
        self._skips_spaces = f"{self.delimiter} " in line
        self._take_header(top, header, names)

    def _runs(self) -> Iterator[Lines]:
        for first, text in self._reader.texts.lines(self.path, self._longest):
            # Only the first line of a run can be longer than a block.
            if max(map(text[: text.index("\n")].count, _DELIMITERS)) > MOST_CELLS:
                raise DataError(
                    f"{self.path}, line {first}: has over {MOST_CELLS:,} cells. Check that its "
                    "rows end in line breaks."
                )
            yield Lines(first, text)

    def _parse(self, lines: Iterable[str], first: int, strict: bool = True) -> Iterator[Row]:
        quoting: Any = csv.QUOTE_NONE if self._quotes == "never" else csv.QUOTE_MINIMAL
        dialect = {"delimiter": self.delimiter, "skipinitialspace": self._skips_spaces}
        rows, line = csv.reader(lines, quoting=quoting, strict=strict, **dialect), first  # type: ignore[arg-type]
        try:
            for cells in rows:
                yield line, cells
                line = first + rows.line_num
        except csv.Error as error:
            raise self._stray_quote(line, f"does not close properly ({error})") from error

    def _cut(self, chunk: Lines) -> Iterator[Row]:
        return self._parse(_lines(chunk.text), chunk.first)

    def chunks(self) -> Iterator[Lines]:
        self._refuse_repeated_names()
        runs, rest = self._runs(), None
        while run := rest or next(runs, None):
            has_quotes = self._quotes != "never" and '"' in run.text
            whole, rest = self._completed(run, runs) if has_quotes else (run, None)
            yield whole

    def _completed(self, run: Lines, further: Iterator[Lines]) -> tuple[Lines, Lines | None]:
        """Check a run's quotes, and extend it to the end of its last row. Also return the rest."""
        lines, done = list(_lines(run.text)), 0
        own = len(lines)

        def fed() -> Iterator[str]:
            yield from lines
            for more in further:  # Reached only inside a quoted cell.
                if sum(map(len, lines[done:])) > self._longest:
                    raise too_long(f"{self.path}, line {run.first + done}", self._longest)
                lines.extend(added := list(_lines(more.text)))
                yield from added

        for line, cells in self._parse(fed(), run.first):
            if (count := 1 + "".join(cells).count("\n")) > 1:
                self._check_long_row(lines[done : done + count], line)
            if (done := done + count) >= own:
                break
        rest = Lines(run.first + done, "".join(lines[done:])) if lines[done:] else None
        return Lines(run.first, "".join(lines[:done])), rest

    def _check_long_row(self, lines: list[str], line: int) -> None:
        """Two stray quotes make a valid cell. It shows in lines that each look like a row."""
        self.long_rows[line] = None
        rows = [text.replace('"', "").split(self.delimiter) for text in lines if text.strip()]
        width = len(self.columns)
        if self._quotes == "always" or width < 2 or any(len(row) < width for row in rows):
            return
        columns = ([row[place] for row in rows] for place in range(-width, width))
        has_numbers = any(2 * sum(map(bool, map(_NUMERIC.fullmatch, c))) > len(c) for c in columns)
        if has_numbers or (self.delimiter == "\t" and all(row[0] for row in rows)):
            raise self._stray_quote(
                line,
                f"closes only on line {line + len(lines) - 1}, and would take in lines that look "
                "like rows",
                " If the cell does span those lines, add  quotes: always",
            )

    def _stray_quote(self, line: int, fault: str, more: str = "") -> DataError:
        return DataError(
            f"{self.path}, line {line}: a quote opens in this row and {fault}. Close or remove it. "
            f"If quotes are ordinary characters in this file, add  quotes: never .{more}"
        )
