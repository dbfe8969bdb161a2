"""The keys and the built-in sources of `kind: table`."""

from typing import Literal, Self

from pydantic import model_validator

from everyrank.data.sources.settings import MISSING_MARKERS, Bundled, DatasetKind, Download

_BUILT_IN: dict[str, Bundled | Download] = {
    "demo-table": Bundled(),
}


class Table(DatasetKind):
    """`kind: table`: CSV files, workbooks, JSON, Parquet or Arrow."""

    implementation = "everyrank.data.sources.table.reader:TableReader"
    built_in = _BUILT_IN

    label: str = "label"
    """The column to predict."""
    label_type: Literal["class", "number"] | None = None
    """`number` for regression. By default `class`, unless the labels look like measurements."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out, such as an id."""
    categories: tuple[str, ...] = ()
    """Columns to one-hot encode, by the values in the training split."""
    missing: Literal["mean", "median", "zero"] | None = None
    """What a missing number is replaced by; by default its row is a bad row."""
    missing_values: tuple[str, ...] = MISSING_MARKERS
    """What marks a missing cell, in any case, besides an empty one or a null."""
    columns: tuple[str, ...] = ()
    """The names of all columns, for files without a header."""
    header: bool | None = None
    """`false` names the columns 1, 2 and so on; `true` accepts a header that looks like data."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for files whose numbers can be read both ways."""
    date_format: str | None = None
    """How dates in the features are written, such as `%d/%m/%Y`, if they can be read both ways."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.columns and self.header:
            raise ValueError("columns is for files without a header; remove it, or header: true")
        if both := set(self.categories) & {self.label, *self.ignore}:
            raise ValueError(f"'{min(both)}' is the label or ignored; take it out of categories")
        return self
