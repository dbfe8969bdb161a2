"""JSON Lines, one JSON array, or objects of several lines each, without holding the file.

ijson is not used: it refuses the NaN that Python writes, and turns half an emoji into `?`.
"""

import datetime
import itertools
import json
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

from everyrank.data.sources.base import Reader
from everyrank.data.sources.parts import EVERY_RECORD
from everyrank.data.sources.records.base import RecordFile, Records
from everyrank.utils.errors import BadFile, DataError
from everyrank.utils.text import AROUND, too_long

SUFFIXES = (".jsonl", ".ndjson", ".json")
MOST_LEVELS = 100
_TOO_DEEP = f"is nested more than {MOST_LEVELS} levels deep; flatten it"
_FIRST_RECORDS, _LONGEST_TOKEN = 100, 16
_BLANK = AROUND + " \t\n"
_SPACE = re.compile(f"[{_BLANK}]*")
_BY_COLUMNS = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_ESCAPED_HALF, _HALF = re.compile(r"\\u[dD][89a-fA-F]"), re.compile("[\ud800-\udfff]")


class Number(str):
    """A JSON number as it was written."""


def as_json(value: Any, level: int = 0) -> Any:
    """Return a field's value in JSON's own types."""
    if level > MOST_LEVELS:
        raise BadFile(_TOO_DEEP)
    if isinstance(value, Number | Decimal):
        return json.loads(str(value))
    if isinstance(value, dict):
        return {str(key): as_json(entry, level + 1) for key, entry in value.items()}
    if isinstance(value, list) and value and all(type(e) is tuple and len(e) == 2 for e in value):
        return as_json(dict(value), level)  # A map of Parquet's.
    if isinstance(value, list | tuple):
        return [as_json(entry, level + 1) for entry in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadFile(f"holds a value of the type {type(value).__name__}, which JSON does not have")


def _without_halves(value: Any) -> Any:
    """A text that was cut inside an emoji keeps half a surrogate pair, which is no character."""
    if isinstance(value, dict):
        return {key: _without_halves(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_without_halves, value))
    return _HALF.sub("\ufffd", value) if type(value) is str else value


class JsonFile(RecordFile):
    def __init__(self, reader: Reader, name: str, path: Path, numbers_as_text: bool) -> None:
        super().__init__(reader, name, path)
        number = Number if numbers_as_text else None
        self._decoder = json.JSONDecoder(parse_int=number, parse_float=number, strict=False)
        self._longest = reader.dataset.limits.longest_line
        start = next(filter(None, (b.lstrip(_BLANK) for b in reader.texts.blocks(path))), "")
        self.starts_as_json, self._is_array = start.startswith(("[", "{")), start.startswith("[")
        self._is_lines = not (self._is_array or re.match(r'\{[ \t]*\n\s*"', start))
        self.unit = "line" if self._is_lines else "entry"
        self._may_be_by_columns = bool(_BY_COLUMNS.match(start))
        self.mended: set[int] = set()
        """The records, of those read so far, in which half a character was replaced."""

    @cached_property
    def _first_keys(self) -> list[tuple[str, ...]]:
        first = itertools.islice(self.records(), _FIRST_RECORDS)
        return [tuple(values) for _, values in first if isinstance(values, dict)]

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        return list(dict.fromkeys(itertools.chain(*self._first_keys)))

    @property
    def has_several_objects(self) -> bool:
        return len(self._first_keys) > 1

    def records(self, places: range = EVERY_RECORD, columns: Collection[str] = ()) -> Records:
        for number, value, text in self._rows_of_columns() or self._objects(places):
            if not isinstance(value, dict | BadFile):
                value = BadFile("is not a JSON object")
            elif _ESCAPED_HALF.search(text):
                try:
                    if repr(mended := _without_halves(value)) != repr(value):
                        self.mended.add(number)
                        value = mended
                except RecursionError:
                    value = BadFile(_TOO_DEEP)
            yield number, value

    def _rows_of_columns(self) -> Iterator[tuple[int, Any, str]] | None:
        """pandas' `to_json` writes one object by default, with each column's cells by the index."""
        if not self._may_be_by_columns:
            return None
        (_, table, text), *others = itertools.islice(self._objects(EVERY_RECORD), 2)
        if others or isinstance(table, BadFile):
            return None
        index = next(iter(table.values())).keys()
        if not all(isinstance(c, dict) and c.keys() == index for c in table.values()):
            return None
        self.unit, half = "row", "".join(_ESCAPED_HALF.findall(text)[:1])
        rows = ({name: cells[key] for name, cells in table.items()} for key in index)
        return ((number, row, half) for number, row in enumerate(rows, 1))

    def _objects(self, places: range) -> Iterator[tuple[int, Any, str]]:
        return self._lines(places) if self._is_lines else self._entries()

    def _lines(self, places: range) -> Iterator[tuple[int, Any, str]]:
        runs = self._reader.texts.lines(self.path, self._longest)
        lines = (pair for first, text in runs for pair in enumerate(text.split("\n"), first))
        stripped = ((number, text) for number, line in lines if (text := line.strip(_BLANK)))
        for place, (number, text) in enumerate(stripped):
            try:
                value = self._decoder.decode(text) if place in places else {}
            except ValueError as error:
                value = BadFile(f"is not JSON ({error}); write one whole object on each line")
            except RecursionError:
                value = BadFile(_TOO_DEEP)
            yield number, value, text

    def _entries(self) -> Iterator[tuple[int, Any, str]]:
        blocks, text, at = self._reader.texts.blocks(self.path), "", 0
        number, line = 1, 1

        def read_on() -> bool:
            """Take twice as much each time, so that a long entry is not parsed over and over."""
            nonlocal text, at, line
            line, rest, more = line + text.count("\n", 0, at), text[at:], ""
            if len(rest) > self._longest:
                raise too_long(f"{self.path}, line {line}, entry {number:,}", self._longest)
            for block in blocks:
                if len(more := more + block) > min(len(rest), self._longest - len(rest)):
                    break
            text, at = rest + more, 0
            return bool(more)

        def peek() -> str:
            nonlocal at
            while (at := _SPACE.match(text, at).end()) == len(text) and read_on():  # type: ignore[union-attr]
                pass
            return text[at : at + 1]

        def entry() -> tuple[Any, int]:
            while True:
                try:
                    value, end = self._decoder.raw_decode(text, at)
                    if end < len(text) - _LONGEST_TOKEN or not read_on():  # A number may go on.
                        return self._decoder.raw_decode(text, at) if at == 0 else (value, end)
                except json.JSONDecodeError as error:
                    is_cut = error.pos > len(text) - _LONGEST_TOKEN or "Unterminated" in error.msg
                    if not (is_cut and read_on()):
                        raise ValueError(error.msg) from error

        end_mark = "]" * self._is_array
        try:
            peek()
            at += self._is_array
            while peek() != end_mark:
                if self._is_array and number > 1:
                    if peek() != ",":
                        raise ValueError("Expecting ',' or ']'")
                    at += 1
                    peek()
                value, end = entry()
                yield number, value, text[at:end]
                number, at = number + 1, end
            at += self._is_array
            if peek():
                raise ValueError("more follows the end of the array")
        except (ValueError, RecursionError) as error:
            fault = _TOO_DEEP if isinstance(error, RecursionError) else f"is not JSON ({error})"
            line += text.count("\n", 0, at)
            raise DataError(
                f"{self.path}, line {line}, entry {number:,}: {fault}. Write one whole array, or "
                "one whole object on each line."
            ) from error
