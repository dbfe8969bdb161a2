"""Tables on disk. Text stays text, also when a spreadsheet opens them."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from everyrank.errors import DataError
from everyrank.storage import write_text

_LOOKS_LIKE_A_FORMULA = re.compile(r"[=+\-@\t\r']")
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


def write_tables(tables: dict[str, pd.DataFrame], folder: Path) -> None:
    for name, frame in tables.items():
        write_text(folder / f"{name}.csv", _with_text(frame, _guarded).to_csv(index=False))


def load_tables(results: str | Path = "results") -> dict[str, pd.DataFrame]:
    """Return every table of a results folder, by name."""
    paths = sorted((Path(results).expanduser() / "tables").glob("*.csv"))
    if not paths:
        raise DataError(f"{results}: has no tables. Run the study, or name its results folder.")
    text = dict.fromkeys(_TEXT_COLUMNS, str)
    options = {"keep_default_na": False, "na_values": [""]}
    return {p.stem: _with_text(pd.read_csv(p, dtype=text, **options), _unguarded) for p in paths}
