"""Finds the rows in which a spreadsheet sums up the others."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from everyrank.data.sources.table.columns import Block

_WORD = re.compile(
    r"\b(sub-?)?(tota(l|ls|le|al)|sum|summe|gesamt\w*|average|mean|итого|всего)\b|合計|合计|总计",
    re.IGNORECASE,
)
_FIRST_COLUMNS, _FEWEST_ROWS, _MOST_MEANS = 3, 3, 3


def called_total(columns: Mapping[str, Any]) -> list[int]:
    """Return the places of the rows that have such a word in one of their first cells."""
    places: set[int] = set()
    for cells in islice(columns.values(), _FIRST_COLUMNS):
        if not isinstance(cells, np.ndarray) and _WORD.search("\n".join(set(cells))):
            places.update(n for n, cell in enumerate(cells) if _WORD.search(cell))
    return sorted(places)


def _matches(row: np.ndarray, expected: np.ndarray) -> tuple[int, int]:
    """Return how many of a row's numbers are the expected ones, as rounded, and of how many."""
    return int(np.isclose(row, expected, 2e-3, 0)[row != 0].sum()), int((row != 0).sum())


def _is_sum(row: np.ndarray, expected: np.ndarray) -> bool:
    same, count = _matches(row, expected)
    return 2 * same >= count > 0  # Beside sums, it may hold shares and means.


def total_lines(blocks: Iterable["Block"]) -> set[int]:
    """Return the lines of one file's totals. A word is not enough: the numbers have to add up."""
    rows, total, last, last_line = 0, np.zeros(1), np.zeros(0), 0
    called: list[tuple[int, np.ndarray, int, np.ndarray]] = []
    for block in blocks:
        values = np.nan_to_num(block.with_targets)
        last, last_line = values[-1].copy(), block.lines[-1]
        others = values.copy()
        others[block.called_total] = 0
        sums = total + others.cumsum(0)
        for earlier, place in enumerate(block.called_total):
            called.append(
                (
                    block.lines[place],
                    values[place].copy(),
                    rows + place - earlier,
                    sums[place].copy(),
                )
            )
        rows, total = rows + len(values) - len(block.called_total), sums[-1]
    found, before = set(), (0, 0 * total)
    for line, row, above, sums in called:
        is_subtotal = above - before[0] > 1 and _is_sum(row, sums - before[1])
        is_mean = (
            len(called) <= _MOST_MEANS
            and above == rows
            and len(set(_matches(row, total / max(1, rows)))) == 1
            and row.any()
        )
        if rows >= _FEWEST_ROWS and (is_subtotal or is_mean or _is_sum(row, total)):
            found.add(line)
        before = (above, sums)
    if 2 * len(found) <= len(called):  # The word is a value like any other, as in "total loss".
        found &= {last_line}
    same, count = _matches(last, total - last)
    is_unnamed_total = rows > 2 * _FEWEST_ROWS and same == count > 1
    return found | {last_line} if is_unnamed_total else found
