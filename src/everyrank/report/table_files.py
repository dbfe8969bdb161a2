"""Tables on disk. Text stays text, also when a spreadsheet opens them."""

import io
import re
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from everyrank.report import markup
from everyrank.report.started import has_moved_on, snapshots_in, started_study
from everyrank.report.study_results import StudyResults
from everyrank.study.layout import Layout
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.findings.training import OUTPUT_OUT_OF_DATE
from everyrank.utils.storage import write_text

_LOOKS_LIKE_A_FORMULA = re.compile(r"[=+\-@\t\r']")
_TEXT_COLUMNS = (
    "dataset experiment run subject file fingerprint weights_sha256 "
    "variant baseline selected selected_on note message positive_class"
)
Tables = dict[str, pd.DataFrame]


def _guarded(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _LOOKS_LIKE_A_FORMULA.match(cell) else cell


def _unguarded(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) else cell


def _with_text(frame: pd.DataFrame, change: Any) -> pd.DataFrame:
    frame = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map(change)
    return frame.rename(columns=change)


def unescaped(frame: pd.DataFrame) -> pd.DataFrame:
    """Undo the quote that keeps a spreadsheet from taking text for a formula."""
    return _with_text(frame, _unguarded)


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
    return [list(map(cell_text, row)) for row in (frame.columns, *frame.itertuples(index=False))]


def as_markdown(frame: pd.DataFrame) -> str:
    head, *body = (list(map(markup.markdown_text, row)) for row in _cells(frame))
    return "".join(map(markup.markdown_row, (head, ["---"] * len(head), *body)))


def as_latex(frame: pd.DataFrame) -> str:
    head, *body = (markup.latex_row(list(map(markup.latex_text, row))) for row in _cells(frame))
    alignment = ("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in frame.dtypes)
    return markup.tabular("".join(alignment), [head], body)


def as_csv(frame: pd.DataFrame) -> str:
    return _with_text(frame, _guarded).to_csv(index=False)


def from_csv(file: Path | IO[str]) -> pd.DataFrame:
    text = dict.fromkeys(_TEXT_COLUMNS.split(), str)
    return unescaped(pd.read_csv(file, dtype=text, keep_default_na=False, na_values=[""]))


def write_tables(tables: Tables, folder: Path) -> None:
    for name, frame in tables.items():
        write_text(folder / f"{name}.csv", as_csv(frame))
    write_text(folder / "summary.md", as_markdown(tables["summary"]))
    write_text(folder / "summary.tex", as_latex(tables["summary"]))


def load_tables(results: str | Path = "results") -> Tables:
    """Return every table of a results folder, by name; during a study, as far as it has come."""
    layout = Layout(Path(results).expanduser())
    stored = {path.stem: from_csv(path) for path in sorted(layout.tables.glob("*.csv"))}
    snapshot = next(iter(snapshots_in(layout.root)), None)
    runs = stored["runs"].to_dict("records") if "runs" in stored else None
    if snapshot and (runs is None or has_moved_on(layout, snapshot, runs)):
        try:
            return stored | _from_records(layout, snapshot)
        except StudyError as error:
            if not stored:
                raise
            OUTPUT_OUT_OF_DATE.report(
                f"the tables in {layout.tables} are older than the runs, and from here {error}"
            )
    if not stored:
        raise DataError(f"{results}: has no tables. Run the study, or name its results folder.")
    return stored


def _from_records(layout: Layout, snapshot: Path) -> Tables:
    from everyrank.report.tables import build_tables  # Late: SciPy takes a second to import.

    with started_study(layout.root, snapshot) as study:
        tables = build_tables(StudyResults.gather(study))
    # Through CSV, so that the columns have the same types during a study and after it.
    return {name: from_csv(io.StringIO(as_csv(frame))) for name, frame in tables.items()}
