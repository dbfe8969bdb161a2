"""The keys and the built-in sources of `kind: table`."""

from typing import Literal

from everyrank.sources.origins import Bundled, Download
from everyrank.sources.settings import DatasetKind

_BUILT_IN: dict[str, Bundled | Download] = {
    "demo-table": Bundled(),
}


class Table(DatasetKind):
    """`kind: table`: CSV files of numbers."""

    implementation = "everyrank.sources.table.reader:TableReader"
    built_in = _BUILT_IN

    label: str = "label"
    """The column to predict."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out, such as an id."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for files whose numbers can be read both ways."""
