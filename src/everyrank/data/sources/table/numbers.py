"""Numbers as people write them, with either decimal mark and any digit grouping."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

Column = Sequence[str] | np.ndarray
"""Its cells, or its numbers if they are parsed already."""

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
# NumPy strips these from a number too, where `tidy` may not.
_OTHER_SPACES = [c for c in map(chr, range(0x3001)) if c.isspace() and c not in " \t"]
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


def parse_lines(
    lines: list[str], delimiter: str, width: int, numeric: Collection[int]
) -> list[Column] | None:
    """Cut lines into columns, if each cell at `numeric` is a `feature` with a decimal point.

    NumPy does it four times as fast as `parse_column`, since it makes no string of a number.
    """
    if not numeric or any(map("".join(lines).__contains__, _OTHER_SPACES)):
        return None
    types = [("", float if place in numeric else object) for place in range(width)]
    try:
        columns = np.loadtxt(lines, types, comments=None, delimiter=delimiter, unpack=True, ndmin=1)
    except ValueError:  # `parse_column` tells which cells they are.
        return None
    if not all((np.abs(columns[place]) <= _LARGEST).all() for place in numeric):
        return None
    return [own + 0.0 if place in numeric else own.tolist() for place, own in enumerate(columns)]
