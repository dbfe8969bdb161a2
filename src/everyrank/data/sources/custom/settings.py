"""The keys of `kind: file.py:ClassName`, where the class is a map-style Dataset."""

from typing import Any

from everyrank.data.sources.settings import DatasetKind


class CustomDataset(DatasetKind):
    """`kind: file.py:ClassName`: any class with `__len__` and `__getitem__`."""

    implementation = "everyrank.data.sources.custom.reader:CustomReader"

    options: dict[str, Any] = {}
    """The class is built as `ClassName(source, **options)`."""
    fields: tuple[str, ...] = ()
    """Names for the entries of an item that is a tuple; by default `0`, `1` and so on."""
