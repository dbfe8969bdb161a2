"""CSV files of predictions, in which text stays text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable
from typing import Any, TextIO

# A number such as -1 is no formula, and a class of that name has to stay what it is.
_FORMULA = re.compile(r"(?![-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)[=+\-@\t\r']")


def _escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(file: TextIO, columns: list[str], rows: Iterable[dict[str, Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_escaped, columns))
    writer.writerows([_escaped(row.get(column)) for column in columns] for row in rows)
