"""Numbers as people write them, with either decimal mark and any digit grouping."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

_LARGEST = float(np.finfo(np.float32).max)


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"([1-9]\d{{0,2}}([{grouping}' ]\d{{3}})+|\d+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    ".": str.maketrans("", "", ",' "),
    ",": str.maketrans(",", ".", ".' "),
}
# With these characters alone, `float` accepts the same numbers as `_NUMBER`.
_UNGROUPED = {mark: re.compile(rf"[-+0-9eE{mark}]*") for mark in ".,"}
_SWITCHES = {"false": 0.0, "true": 1.0}


def marks_that_fit(cell: str) -> list[str]:
    """Return the decimal marks with which the cell is a number."""
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]


def number(cell: str, decimal: str) -> float | None:
    if not _NUMBER[decimal].fullmatch(cell):
        return None
    return float(cell.translate(_PLAIN[decimal])) + 0.0


def feature(cell: str, decimal: str) -> float | None:
    """Return a number that float32 holds. True and false are 1 and 0."""
    value = number(cell, decimal)
    if value is None:
        return _SWITCHES.get(cell.lower())
    return value if abs(value) <= _LARGEST else None


def parse_column(cells: Sequence[str], decimal: str, missing: set[str]) -> np.ndarray:
    """Return `feature` of each cell, and NaN for one that is unusable or marks a missing value."""
    if not missing.isdisjoint(cells):
        present = [place for place, cell in enumerate(cells) if cell not in missing]
        values = np.full(len(cells), np.nan)
        values[present] = parse_column([cells[place] for place in present], decimal, missing)
        return values
    text = "".join(cells)
    has_marker = "E" in text and not missing.isdisjoint(map(str.casefold, cells))
    if _UNGROUPED[decimal].fullmatch(text) and not has_marker:
        with suppress(ValueError):
            plain = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
            values = np.fromiter(map(float, plain), np.float64, len(plain)) + 0.0
            return np.where(np.abs(values) <= _LARGEST, values, np.nan)
    found = [None if cell.casefold() in missing else feature(cell, decimal) for cell in cells]
    return np.array(found, np.float64)
