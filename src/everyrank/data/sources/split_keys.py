"""The values by which `group_by`, `order_by` and `stratify` place a sample.

They are stored in the sample, so that the audit can check the split from the shards alone.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from everyrank.data.shards.codec import GROUP, ORDER, STRATUM
from everyrank.data.sources.base import BadCell, Item
from everyrank.data.sources.labels import NO_LABEL
from everyrank.data.sources.split_settings import Split
from everyrank.utils.errors import BadFile, DataError, suggest

_LEVELS = {"file": 0, "folder": -1}
_ABSENT = object()


def folder_level(name: str) -> int | None:
    """Return the level that a name means: 1 is the top folder, -1 the file's own, 0 the file."""
    return int(name) if name.removeprefix("-").isdecimal() else _LEVELS.get(name)


def _folder(file: str, level: int) -> str:
    folders = PurePosixPath(file).parts[:-1]
    if abs(level) > len(folders):
        raise BadFile(f"has no folder at level {level}, which split.group_by names")
    # The name alone: ill/patient7 and well/patient7 are one patient.
    return folders[level - 1 if level > 0 else level] if level else file


def _look_up(record: Any, name: str) -> Any:
    if not isinstance(record, Mapping):
        return _ABSENT
    if name in record:
        return record[name]
    found = (
        _look_up(record[field], name.removeprefix(f"{field}."))
        for field in record
        if name.startswith(f"{field}.")
    )
    return next((value for value in found if value is not _ABSENT), _ABSENT)


def _as_text(value: Any, name: str, setting: str) -> str:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = str(value.flat[0]) if value.dtype.kind == "M" else value.item()
    if isinstance(value, float):
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is None or value == "":
        raise BadCell(f"has no value in '{name}', which split.{setting} needs", name)
    if not isinstance(value, str | bytes | int | float | Decimal | date):
        kind = type(value).__name__
        raise BadCell(f"has a {kind} in '{name}', and split.{setting} needs one value", name)
    return str(value).strip()


def _value(item: Item, file: str | None, name: str, setting: str) -> str:
    for record in (item.record, item.fields):
        if (value := _look_up(record, name)) is not _ABSENT:
            return _as_text(value, name, setting)
    if setting == "group_by" and file and (level := folder_level(name)) is not None:
        return _folder(file, level)
    choices = [*(item.record or item.fields), *(_LEVELS if file and setting == "group_by" else ())]
    raise BadCell(f"has no field '{name}' for split.{setting}; {suggest(name, choices)}", name)


def _stratum(item: Item, label: int) -> str:
    if label != NO_LABEL:
        return str(label)
    if isinstance(name := (item.record or item.fields).get("label"), str | int):
        return str(name)
    raise DataError(
        "split.stratify keeps the shares of classes, and a sample has no class in a field called "
        "label. Remove stratify, or give every sample a class."
    )


def keys_of(item: Item, file: str | None, label: int, split: Split, needed: bool) -> dict[str, str]:
    """Samples that will not be divided need none, but their groups still serve the bootstrap."""
    keys = {}
    if split.group_by:
        with suppress(*(() if needed else (BadFile,))):
            keys[GROUP] = _value(item, file, split.group_by, "group_by")
    if split.order_by and needed:
        keys[ORDER] = _value(item, file, split.order_by, "order_by")
    if split.stratify and needed:
        keys[STRATUM] = _stratum(item, label)
    return keys
