"""Tables on disk. Text stays text, also when a spreadsheet opens them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from everyrank.errors import DataError
from everyrank.storage import write_text

_LOOKS_LIKE_A_FORMULA = re.compile(r"[=+\-@\t\r']")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)
_TEXT_COLUMNS = ("dataset", "experiment", "run", "subject", "file", "fingerprint", "weights_sha256")


def _guarded(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _LOOKS_LIKE_A_FORMULA.match(cell) else cell


def _unguarded(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) else cell


def _with_text(frame: pd.DataFrame, change: Any) -> pd.DataFrame:
    frame = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map(change)
    return frame.rename(columns=change)


def cell_text(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return str(value)


def _cells(frame: pd.DataFrame) -> list[list[str]]:
    rows = [frame.columns, *frame.itertuples(index=False)]
    return [[" ".join(cell_text(value).split()) for value in row] for row in rows]


def as_markdown(frame: pd.DataFrame) -> str:
    head, *body = ([_MARKDOWN.sub(r"\\\g<0>", cell) for cell in row] for row in _cells(frame))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def as_latex(frame: pd.DataFrame) -> str:
    """Return a `tabular` with the rules of the booktabs package."""
    head, *body = (" & ".join(c.translate(_LATEX) for c in row) + r" \\" for row in _cells(frame))
    alignment = "".join(
        "r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in frame.dtypes
    )
    start, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
    return "\n".join([start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", end, ""])


def write_tables(tables: dict[str, pd.DataFrame], folder: Path) -> None:
    for name, frame in tables.items():
        write_text(folder / f"{name}.csv", _with_text(frame, _guarded).to_csv(index=False))
    write_text(folder / "summary.md", as_markdown(tables["summary"]))
    write_text(folder / "summary.tex", as_latex(tables["summary"]))


def load_tables(results: str | Path = "results") -> dict[str, pd.DataFrame]:
    """Return every table of a results folder, by name."""
    paths = sorted((Path(results).expanduser() / "tables").glob("*.csv"))
    if not paths:
        raise DataError(f"{results}: has no tables. Run the study, or name its results folder.")
    text = dict.fromkeys(_TEXT_COLUMNS, str)
    options = {"keep_default_na": False, "na_values": [""]}
    return {p.stem: _with_text(pd.read_csv(p, dtype=text, **options), _unguarded) for p in paths}
