"""Opens a new table for a finished run, whose own columns say what to read."""

from pathlib import Path

from everyrank.data.sources.causes import abridged
from everyrank.data.sources.table.columns import Columns
from everyrank.data.sources.table.names import find, folded
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.sheet import Sheet, open_sheet, rows_of
from everyrank.utils.errors import DataError
from everyrank.utils.storage import Record
from everyrank.utils.text import TextOpener


def numeric_columns(info: Record) -> list[str]:
    """In `columns`, the one-hot columns follow these."""
    one_hot = sum(map(len, info.get("categories", {}).values()))
    return info["columns"][: len(info["columns"]) - one_hot]


def settings_as_trained(dataset: Table, trained_on: Record) -> Table:
    """The dataset says how its files are written, and the run what their values mean."""
    info = trained_on["info"]
    used = [*numeric_columns(info), *info.get("categories", ())]
    return dataset.model_copy(
        update={
            "categories": tuple(info.get("categories", ())),
            "ignore": tuple(name for name in dataset.ignore if not find(name, used)),
            "missing": trained_on["settings"].get("missing"),
            "label_type": "class" if "classes" in info else "number",
        }
    )


def _open_unlabelled(
    name: str, path: Path, dataset: Table, texts: TextOpener, used: list[str]
) -> Sheet:
    sheet = open_sheet(name, path, dataset, texts, used)
    if dataset.columns or dataset.header is False:
        width = len(used) + len({*dataset.ignore, *dataset.split.columns}) + 1
        names = dataset.columns or tuple(str(place + 1) for place in range(width))
        cells = next((cells for _, cells in rows_of(sheet)), [])
        if len(cells) == len(names) - 1:
            names = tuple(column for column in names if folded(column) != folded(dataset.label))
        sheet = open_sheet(name, path, dataset.model_copy(update={"columns": names}), texts, used)
    return sheet


def open_columns(
    name: str, path: Path, dataset: Table, texts: TextOpener, info: Record, labelled: bool
) -> tuple[Columns, list[str]]:
    """Return the file's columns in the run's order, and those that nothing accounts for."""
    numbers = numeric_columns(info)
    used = [*numbers, *dataset.categories]
    if labelled:
        sheet = open_sheet(name, path, dataset, texts)
    else:
        sheet = _open_unlabelled(name, path, dataset, texts, used)
    found = {name: find(name, sheet.header) for name in used}
    if lacking := [name for name, column in found.items() if column is None]:
        raise DataError(
            f"{path}: lacks columns that the run was trained on: "
            f"{abridged(map(repr, lacking), 10)}. "
            f"It has {abridged(filter(None, sheet.header), 20)}. Add or rename them."
        )
    ignored = tuple(name for name in dataset.ignore if find(name, sheet.header))
    columns = Columns(sheet, dataset.model_copy(update={"ignore": ignored}), labelled, True)
    others = [name for name in columns.numbers if name not in found.values()]
    columns.numbers = [str(found[name]) for name in numbers]
    columns.categories = [str(found[name]) for name in dataset.categories]
    columns.ignored += others
    columns.missing_fix = "fill it in, as the run has no value to put there"
    return columns, others
