"""The keys of `kind: file.py:ClassName`, where the class is a map-style Dataset."""

from typing import Any

from everyrank.sources.settings import DatasetKind


class OwnDataset(DatasetKind):
    """`kind: file.py:ClassName`: any class with `__len__` and `__getitem__`."""

    implementation = "everyrank.sources.own.reader:OwnReader"

    options: dict[str, Any] = {}
    """The class is built as `ClassName(source, **options)`."""
    fields: tuple[str, ...] = ()
    """Names for the entries of an item that is a tuple; by default `0`, `1` and so on."""
