"""Turns what a Dataset returns into what a shard holds, without changing any value."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from everyrank.data.shards.codec import KEY, Sample
from everyrank.utils.errors import BadFile

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_INT64 = range(-(2**63), 2**63)


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()  # NumPy has no bfloat16, and float32 holds every value of it.
    return tensor.to_dense().numpy(force=True)


def _from_list(entries: list[Any]) -> Any:
    """A list of integers, or of floats, becomes an array, so that batches can be stacked."""
    kinds = set(map(type, entries))
    if kinds == {float} or (kinds <= {int} and all(entry in _INT64 for entry in entries)):
        return np.array(entries, float if float in kinds else np.int64)
    return [storable(entry) for entry in entries]


def storable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _from_tensor(value)
    if isinstance(value, np.ma.MaskedArray):
        raise BadFile("holds a masked array; return its data and its mask as two fields")
    if isinstance(value, Image.Image | np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind in "OUST":
            return storable(array.tolist())
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if isinstance(value, Mapping):
        return {name: storable(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return _from_list(list(value))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def fields_of(item: Any, names: tuple[str, ...]) -> Sample:
    if item is None:
        raise BadFile("is None; raise an error for an item that cannot be read")
    if isinstance(item, Mapping):
        return {str(name): storable(value) for name, value in item.items() if name != KEY}
    entries = item if isinstance(item, tuple) else (item,)
    names = names or getattr(item, "_fields", None) or tuple(map(str, range(len(entries))))
    if len(names) != len(entries):
        raise BadFile(f"has {len(entries)} entries, and the dataset's fields: names {len(names)}")
    return dict(zip(names, map(storable, entries), strict=True))
