"""One sheet of a workbook, with each cell as the text that a CSV file would hold."""

import itertools
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from everyrank.data.sources.base import Reader
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.records.base import find
from everyrank.data.sources.records.grid import TOP_ROWS, Grid, Row, find_header
from everyrank.utils.errors import DataError, describe, suggest

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ROWS_AT_ONCE = 2048


def _as_text(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _rows(sheet: Any) -> Iterator[Row]:
    rows = sheet.iter_rows() if sheet.start else ()
    return enumerate((list(map(_as_text, cells)) for cells in rows), 1)


def _filled_down(sheet: Any, header_line: int) -> Iterator[Row]:
    """A cell that is merged over several rows, as pandas writes a MultiIndex, is in each."""
    starting, merged = defaultdict[int, dict[int, int]](dict), dict[int, tuple[str, int]]()
    for (top, column), (bottom, _) in (sheet.start and sheet.merged_cell_ranges) or ():
        if top >= header_line and sheet.start[1] <= column <= sheet.end[1]:
            starting[top + 1][column - sheet.start[1]] = bottom + 1
    for line, cells in _rows(sheet):
        for column, (value, last) in merged.items() if any(cells) else ():
            cells[column] = value if line <= last else cells[column]
        merged |= {column: (cells[column], last) for column, last in starting.pop(line, {}).items()}
        yield line, cells


class Workbook(Grid):
    def __init__(
        self,
        reader: Reader,
        name: str,
        path: Path,
        wanted: Collection[str],
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(reader, name, path)
        sheets = self._sheets(reader.dataset.sheet)
        tops = {n: list(itertools.islice(_rows(sheet), TOP_ROWS)) for n, sheet in sheets.items()}
        headers = {n: find_header(top, wanted if names is None else ()) for n, top in tops.items()}
        fitting = [n for n in tops if headers[n].is_named or (names is not None and tops[n])]
        if fitting[1:]:
            raise DataError(
                f"{path}: the sheets {abridged(map(repr, fitting), 10)} each hold such data. Name "
                f"one, as in  sheet: {fitting[0]}"
            )
        best = max(headers, key=lambda sheet: headers[sheet][:2])
        self._sheet = sheets[best]
        self._take_header(tops[best], headers[best], names)

    def _sheets(self, chosen: str | None) -> dict[str, Any]:
        """Return the sheet that the dataset names, or else all visible ones."""
        try:
            if zipfile.is_zipfile(self._seekable):
                with zipfile.ZipFile(self._seekable) as archive:
                    size = sum(member.file_size for member in archive.infolist())
                if size > self._reader.dataset.limits.member_bytes:
                    raise DataError(f"{self.path}: unpacks to more than limits.member_mb allows.")
            with self._seekable.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            if chosen and not (chosen := find(wanted := chosen, book.sheet_names)):
                choices = suggest(wanted, book.sheet_names)
                raise DataError(f"{self.path}: has no sheet '{wanted}'; {choices}")
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            return {name: book.get_sheet_by_name(name) for name in ([chosen] if chosen else shown)}
        except (CalamineError, zipfile.BadZipFile) as error:
            raise DataError(
                f"{self.path}: is not a whole workbook, or has a password ({describe(error)}). "
                "Open it, and save it again as xlsx or CSV."
            ) from error

    def chunks(self) -> Iterator[list[Row]]:
        self._refuse_repeated_names()
        rows = _filled_down(self._sheet, self.header_line)
        return iter(lambda: list(itertools.islice(rows, _ROWS_AT_ONCE)), [])

    def _cut(self, chunk: list[Row]) -> Iterator[Row]:
        return iter(chunk)
