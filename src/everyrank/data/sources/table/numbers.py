"""Numbers as people and spreadsheets write them: either decimal mark, prices and percentages."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import compress
from typing import Any

import numpy as np

from everyrank.data.sources.records.base import tidy

_LARGEST = float(np.finfo(np.float32).max)


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    # India groups digits as 12,34,567.
    in_threes = rf"[1-9]\d{{0,2}}([{grouping}' ]\d{{3}})+"
    whole = rf"({in_threes}|[1-9]\d?([{grouping}]\d\d)+[{grouping}]\d{{3}}|\d+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
# With these characters alone, `float` accepts the same numbers as `_NUMBER`.
_UNGROUPED = {mark: re.compile(rf"[-+0-9eE{mark}]*") for mark in ".,"}
_SWITCHES = {"false": 0.0, "true": 1.0}
_CURRENCY = re.compile(
    r"[A-Z]{0,2}\$|[\xa2-\xa5\u20a0-\u20c0\u0e3f\uffe5\u5186\u5143]|z\u0142|K\u010d"
    r"|(?<![A-Za-z])(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr\.?|Rs\.?)(?![A-Za-z])"
)


def _bare(cell: str) -> str:
    """Take off a currency, and turn the brackets or the last minus of accounting into a sign."""
    text, currencies = _CURRENCY.subn("", cell, 1)
    text = text.strip()
    if currencies and text == "-":
        return "0"
    if text[:1] + text[-1:] == "()" or text[1:].endswith("-"):
        text = "-" + text.strip("()").removesuffix("-").strip()
    return text.replace("- ", "-", 1)


def marks_that_fit(cell: str) -> list[str]:
    """Return the decimal marks with which the cell is a number."""
    text = _bare(tidy(cell)).removesuffix("%").rstrip()
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]


def number(cell: str, decimal: str) -> float | None:
    """Read a plain number."""
    if not _NUMBER[decimal].fullmatch(cell):
        return None
    return float(cell.translate(_PLAIN[decimal])) + 0.0


def feature(cell: str, decimal: str) -> float | None:
    """Return a number that float32 holds. 18% is 0.18, and true and false are 1 and 0."""
    if (value := number(cell, decimal)) is None:
        text = _bare(cell := tidy(cell))
        if (value := number(text.removesuffix("%").rstrip(), decimal)) is None:
            return _SWITCHES.get(cell.lower())
        if text.endswith("%"):  # Without the rounding of a division, to agree with a workbook.
            value = float(Decimal(repr(value)).scaleb(-2))
    return value if abs(value) <= _LARGEST else None


def parse_column(cells: Sequence[str], decimal: str) -> np.ndarray:
    """Return `feature` of each cell, and NaN where it has none."""
    if _UNGROUPED[decimal].fullmatch("".join(cells)):
        with suppress(ValueError):
            plain = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
            values = np.array([float(cell or "nan") for cell in plain]) + 0.0
            return np.where(np.abs(values) <= _LARGEST, values, np.nan)
    found = {cell: feature(cell, decimal) for cell in set(cells)}
    return np.array([found[cell] for cell in cells], np.float64)


def currencies_in(cells: Sequence[str], values: np.ndarray) -> set[str]:
    if _UNGROUPED["."].fullmatch("".join(cells).replace(",", "")):
        return set()
    return set(_CURRENCY.findall("\n".join(compress(cells, values == values))))


def parse_lines(
    text: str, delimiter: str, width: int, numeric: Collection[int]
) -> list[Any] | None:
    """Cut lines into columns, if each is a row whose cells at `numeric` are plain numbers.

    NumPy does it four times as fast as `parse_column`, since it makes no string of a number.
    """
    lines = text.split("\n")[:-1]
    if not numeric or '"' in text or "#" in text or not all(lines):
        return None
    types = [("", float if place in numeric else object) for place in range(width)]
    try:
        columns = np.loadtxt(lines, types, comments=None, delimiter=delimiter, unpack=True, ndmin=1)
    except ValueError:  # `parse_column` tells which cells they are.
        return None
    if not all((np.abs(columns[place]) <= _LARGEST).all() for place in numeric):
        return None
    return [own + 0.0 if place in numeric else own.tolist() for place, own in enumerate(columns)]
