"""One sample to tar members and back, named as WebDataset names them."""

import io
import itertools
import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.lib import format as npy

from everyrank.data.shards import tar
from everyrank.utils.errors import BadFile, ShardError

Sample = dict[str, Any]
KEY = "__key__"
GROUP, ORDER, STRATUM = "__group__", "__order__", "__stratum__"
"""The fields that hold a sample's values for `group_by`, `order_by` and `stratify`."""
_KEY_DIGITS = 10
_LONGEST_FIELD = 80  # A tar header has 100 bytes for the key, the field and the type.


@lru_cache(maxsize=1024)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    npy.write_array_header_1_0(buffer, {"descr": dtype, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


@lru_cache(maxsize=1024)
def _npy_layout(header: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    shape, _, dtype = npy.read_array_header_1_0(io.BytesIO(header[npy.MAGIC_LEN :]))
    if dtype.hasobject:  # NumPy would take the file's bytes for pointers.
        raise ShardError("a shard holds an array of Python objects, which everyrank never writes")
    return dtype, shape


def _is_json(value: Any) -> bool:
    """Whether JSON gives the value back as it is."""
    if isinstance(value, dict):
        return all(isinstance(name, str) and _is_json(entry) for name, entry in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _nested(entries: Iterable[Any]) -> bytes:
    return encode(0, {str(place): entry for place, entry in enumerate(entries)})


def _member(field: str, value: Any) -> tuple[str, bytes]:
    """Return the suffix and the bytes that a value is stored as."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OV":
            raise BadFile(f"its field '{field}' is an array of Python objects or records")
        return "npy", _npy_header(value.dtype.str, value.shape) + value.tobytes()
    if isinstance(value, str):
        return "txt", value.encode(errors="backslashreplace")
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return "cls", b"%d" % int(value)
    if isinstance(value, bytes):
        return "bin", value
    if isinstance(value, np.generic):
        return _member(field, np.asarray(value))
    if _is_json(value):
        return "json", json.dumps(value).encode()
    if isinstance(value, list | tuple):
        return "list", _nested(value)
    if isinstance(value, dict):
        return "dict", _nested(entry for pair in value.items() for entry in pair)
    raise BadFile(
        f"its field '{field}' is a {type(value).__name__}, which cannot be stored; "
        "use arrays, numbers, strings, bytes, and lists or dicts of them"
    )


@lru_cache(maxsize=1024)
def _check_name(field: str) -> None:
    usable = isinstance(field, str) and field != KEY and not {"/", "\0"} & set(field)
    if not usable or len(field.encode()) > _LONGEST_FIELD:
        raise BadFile(
            f"{field!r} cannot name a field; use a string of up to {_LONGEST_FIELD} bytes, "
            "without a slash"
        )


def encode(key: int, fields: Sample) -> bytes:
    """Store each field exactly, or raise `BadFile`."""
    if not fields:
        raise BadFile("has no fields")
    parts = []
    for field, value in fields.items():
        _check_name(field)
        suffix, data = _member(field, value)
        parts.append(tar.pack(f"{key:0{_KEY_DIGITS}}.{field}.{suffix}", data))
    return b"".join(parts)


def _members(field: str, values: Any) -> list[bytes]:
    if not isinstance(values, np.ndarray):
        names = list(map(repr, values))  # Unlike ==, it tells 1 from 1.0, and 0.0 from -0.0.
        distinct = dict(zip(names, values, strict=True))
        members = {name: encode(0, {field: value}) for name, value in distinct.items()}
        return list(map(members.__getitem__, names))
    first = np.frombuffer(encode(0, {field: values[0]}), np.uint8)
    data = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    start = tar.BLOCK + len(_npy_header(values.dtype.str, values.shape[1:]))
    rows = np.tile(first, (len(values), 1))
    rows[:, start : start + data.shape[1]] = data
    return rows.view(f"V{len(first)}").ravel().tolist()


def encode_each(columns: dict[str, Any]) -> list[bytes]:
    """Return `encode` of each row with key 0. A column is an array, or a list of JSON's values."""
    members = (_members(field, values) for field, values in columns.items())
    return list(map(b"".join, zip(*members, strict=True)))


def with_keys(encoded: Sequence[bytes], first: int) -> list[memoryview]:
    """Give encoded samples the keys from `first` on, as if they had been encoded with those."""
    joined, sizes = bytearray().join(encoded), np.fromiter(map(len, encoded), np.int64)
    tar.rename(joined, sizes, tar.digits_of(first + np.arange(len(sizes)), 10, _KEY_DIGITS))
    view, edges = memoryview(joined), [0, *np.cumsum(sizes).tolist()]
    return [view[start:end] for start, end in itertools.pairwise(edges)]


def inputs_of(sample: Sample) -> Sample:
    """Return what a model reads, without the label, the file's name and everyrank's own fields."""
    names = sorted(sample.keys() - {KEY, GROUP, ORDER, STRATUM, "source", "label"}, key=str)
    return {name: sample[name] for name in names} or sample


def content_hash(fields: Sample) -> int:
    """Return 64 bits that equal samples share."""
    return xxhash.xxh3_64_intdigest(encode(0, fields))


@lru_cache(maxsize=4096)
def _member_layout(header: bytes) -> tuple[str, str, int]:
    """Return the field, suffix and size, given a tar header from after the key up to its size."""
    field, _, suffix = header[1 : header.index(0)].decode().rpartition(".")
    return field, suffix, int(header[-11:], 8)


def _value(suffix: str, data: bytes) -> Any:
    if suffix == "bin":
        return data
    if suffix == "json":
        return json.loads(data)
    entries = [entry for field, entry in decode(data).items() if field != KEY]
    return entries if suffix == "list" else dict(zip(entries[::2], entries[1::2], strict=True))


def decode(frame: bytes) -> Sample:
    """Read a frame whose checksum has been verified."""
    sample: Sample = {}
    start = 0
    while start < len(frame):
        field, suffix, size = _member_layout(frame[start + _KEY_DIGITS : start + 135])
        start += tar.BLOCK
        end = start + size
        if suffix == "npy":
            body = start + 10 + frame[start + 8] + 256 * frame[start + 9]
            dtype, shape = _npy_layout(frame[start:body])
            # A copy is writable, as torch wants, and lets go of the frame's padding.
            sample[field] = np.ndarray(shape, dtype, frame, body).copy()
        elif suffix == "txt":
            sample[field] = frame[start:end].decode()
        elif suffix == "cls":
            sample[field] = int(frame[start:end])
        else:
            sample[field] = _value(suffix, frame[start:end])
        start = end + -size % tar.BLOCK
    sample[KEY] = frame[:_KEY_DIGITS].decode()
    return sample
