"""One sample to tar members and back, named as WebDataset names them."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy

from everyrank.errors import ShardError
from everyrank.shards import tar

Sample = dict[str, Any]
KEY = "__key__"
_KEY_DIGITS = 10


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


def encode(key: int, fields: Sample) -> bytes:
    """Store arrays as `.npy`, integers as `.cls` and text as `.txt`."""
    parts = []
    for field, value in fields.items():
        if isinstance(value, np.ndarray):
            suffix, data = "npy", _npy_header(value.dtype.str, value.shape) + value.tobytes()
        elif isinstance(value, str):
            suffix, data = "txt", value.encode(errors="backslashreplace")
        else:
            suffix, data = "cls", b"%d" % value
        parts.append(tar.pack(f"{key:0{_KEY_DIGITS}}.{field}.{suffix}", data))
    return b"".join(parts)


@lru_cache(maxsize=4096)
def _member_layout(header: bytes) -> tuple[str, str, int]:
    """Return the field, suffix and size, given a tar header from after the key up to its size."""
    _, field, suffix = header[: header.index(0)].decode().split(".")
    return field, suffix, int(header[-11:], 8)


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
        else:
            sample[field] = int(frame[start:end])
        start = end + -size % tar.BLOCK
    sample[KEY] = frame[:_KEY_DIGITS].decode()
    return sample
