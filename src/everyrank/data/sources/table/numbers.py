"""Numbers as people write them, with either decimal mark and any digit grouping."""

import re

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
