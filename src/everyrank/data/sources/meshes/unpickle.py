"""Loads pickled plain data and arrays, and refuses everything else by name.

No NumPy constructor is handed to the pickle: with an object dtype, those turn a file's bytes
into pointers. Stand-ins collect what the pickle says, and `as_array` builds the array from that.
"""

import io
import pickle
import re
from collections import OrderedDict
from functools import lru_cache
from typing import Any

import numpy as np

from everyrank.utils.errors import BadFile


@lru_cache(maxsize=64)
def _real_dtype(byte_order: str, code: str) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufUS]\d+", code):
        raise BadFile(f"holds an array of type {code}, where numbers or text belong")
    return np.dtype(byte_order + code)


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array:
    def __init__(self, *_: object) -> None:
        self.parts: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.parts = (data, dtype, shape, "F" if fortran else "C", None)


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: str, axes: Any = None) -> _Array:
    array = _Array()
    array.parts = (data, dtype, shape, order, axes)
    return array


def _scalar(dtype: _Dtype, data: bytes = b"") -> _Array:
    return _from_buffer(data, dtype, (), "C")


def _load_storage(data: bytes) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise BadFile(
            f"has a nested pickle in a tensor that refers to {named[1] if named else 'code'}, "
            "which is not plain data; it was refused"
        ) from error


def _rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any, *_: object) -> Any:
    import torch

    flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
    return flat.as_strided(size, stride, offset)


_ADMITTED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "scalar"): _scalar,
    ("numpy._core.numeric", "_frombuffer"): _from_buffer,
    ("torch.storage", "_load_from_bytes"): _load_storage,
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "bytearray"): lambda data=b"": memoryview(data).tobytes(),
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "complex"): complex,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        current = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        admitted = _ADMITTED.get((current, name))
        if admitted is None:
            raise BadFile(f"refers to {module}.{name}, which is not plain data; it was refused")
        # A pickle can set attributes on what it is given, so it gets a throwaway wrapper.
        return lambda *arguments: admitted(*arguments)


def load(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data), encoding="latin-1").load()


def as_array(value: Any, largest: int) -> np.ndarray:
    """Return a loaded array, tensor or list as an array of at most `largest` bytes."""
    if isinstance(value, _Array):
        data, dtype, shape, order, axes = value.parts
        flat = np.frombuffer(data, _real_dtype(dtype.byte_order, dtype.code))
        return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)
    if isinstance(value, list | tuple):
        if all(isinstance(entry, int | float) for entry in value):
            return np.array(value)
        return np.stack([as_array(entry, largest // len(value)) for entry in value])
    if type(value).__module__ == "torch":
        if value.numel() * value.element_size() > largest:
            raise BadFile("has a tensor that expands past the dataset's limits.member_mb")
        return (value.float() if value.is_floating_point() else value).numpy()
    raise BadFile(f"has {type(value).__name__} where an array belongs")
