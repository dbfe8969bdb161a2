"""Tar headers, written and walked directly.

`tarfile` takes a damaged header or a cut between members for the end of the archive, and is
several times slower on small members.
"""

import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import numpy as np

from everyrank.utils.errors import ShardError

BLOCK = 512
END_OF_ARCHIVE = bytes(2 * BLOCK)
_EMPTY = bytes(BLOCK)
_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_TYPE_AND_REST = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_CHECKSUM_FIELD = 8 * ord(" ")
_CONSTANT_SUM = sum(_OWNER + _TIME + _TYPE_AND_REST) + _CHECKSUM_FIELD
_LARGEST_EXTENSION = 1 << 24


class Member(NamedTuple):
    name: str
    data: bytes | None
    """None for links, devices and sparse files, whose content is not in the member."""


@lru_cache(maxsize=4096)
def _header_after_name(name_length: int, name_sum: int, data_size: int) -> bytes:
    size = b"%011o\0" % data_size
    checksum = b"%06o\0 " % (_CONSTANT_SUM + name_sum + sum(size))
    return b"".join((bytes(100 - name_length), _OWNER, size, _TIME, checksum, _TYPE_AND_REST))


def pack(name: str, data: bytes) -> bytes:
    """Return one ustar member with no owner and no time, so that it never varies."""
    encoded = name.encode()
    rest = _header_after_name(len(encoded), sum(encoded), len(data))
    return b"".join((encoded, rest, data, bytes(-len(data) % BLOCK)))


def _octal(digits: np.ndarray) -> np.ndarray:
    return (digits.astype(np.int64) - ord("0")) @ 8 ** np.arange(digits.shape[1])[::-1]


def digits_of(numbers: np.ndarray, base: int, width: int) -> np.ndarray:
    """Return a row of characters for each number, padded with zeros."""
    return (numbers[:, None] // base ** np.arange(width)[::-1] % base + ord("0")).astype(np.uint8)


def rename(runs: bytearray, sizes: np.ndarray, prefixes: np.ndarray) -> None:
    """Overwrite how names begin, in runs of members from `pack`: a row of characters a run."""
    blocks, width = np.frombuffer(runs, np.uint8).reshape(-1, BLOCK), prefixes.shape[1]
    ends = np.cumsum(sizes) // BLOCK
    headers = ends - sizes // BLOCK
    while len(headers):  # The first member of every run, then the second, and so on.
        added = (prefixes.astype(np.int64) - blocks[headers, :width]).sum(1)
        blocks[headers, 148:154] = digits_of(_octal(blocks[headers, 148:154]) + added, 8, 6)
        blocks[headers, :width] = prefixes
        headers = headers + 1 + (_octal(blocks[headers, 124:135]) + BLOCK - 1) // BLOCK
        has_more = headers < ends
        headers, ends, prefixes = headers[has_more], ends[has_more], prefixes[has_more]


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError(f"{field!r} is not a number")
    return int(digits, 8)


def _checksum(header: bytes) -> int:
    """Add up the bytes, with spaces for the checksum's own."""
    # The low half of Adler-32 is such a sum, exact for 256 bytes, and far faster than `sum`.
    first, second = zlib.adler32(header[:148] + header[156:256], 0), zlib.adler32(header[256:], 0)
    return (first & 0xFFFF) + (second & 0xFFFF) + _CHECKSUM_FIELD


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records = {}
    while data.strip(b"\0"):
        digits = data[: data.index(b" ")]
        length = int(digits)
        if not len(digits) < length <= len(data):
            raise ValueError("a pax record has the wrong length")
        key, _, value = data[len(digits) + 1 : length - 1].partition(b"=")
        records[key], data = value, data[length:]
    return records


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def members(stream: BinaryIO, largest_member: int, largest_total: int) -> Iterator[Member]:
    """Walk a ustar, GNU or pax archive, or several in a row, and insist that it ends properly."""
    offset = empty_blocks = 0
    extended: dict[bytes, bytes] = {}

    def read(size: int) -> bytes:
        nonlocal offset
        offset += size
        if offset > largest_total:
            raise ShardError(
                f"unpacks to more than {largest_total:,} bytes; "
                "if that is right, raise the dataset's limits.expansion"
            )
        return stream.read(size)

    while header := read(BLOCK):
        if header == _EMPTY:
            empty_blocks += 1
            continue
        if len(header) < BLOCK:
            raise ShardError("is cut short inside a tar header")
        try:
            if empty_blocks == 1:
                raise ValueError("an empty block stands before it")
            if _number(header[148:156]) != _checksum(header):
                raise ValueError("its checksum is wrong")
            empty_blocks, kind, size = 0, header[156:157], _number(header[124:136])
            if kind in b"xgLK":
                if size > _LARGEST_EXTENSION:
                    raise ValueError("its extension is too long")
                data = read(size + -size % BLOCK)[:size]
                if len(data) < size:
                    raise ShardError("is cut short inside a tar header")
                if kind == b"x":
                    extended |= _pax_records(data)
                elif kind == b"L":
                    extended[b"path"] = data.rstrip(b"\0")
                continue
            size = abs(int(extended.get(b"size", size)))
        except ValueError as error:
            raise ShardError(f"has a bad tar header before byte {offset:,}: {error}") from error
        name = (extended.get(b"path") or _name(header)).decode(errors="backslashreplace")
        regular = kind in b"0\x007"
        if extended:
            regular &= not any(key.startswith(b"GNU.sparse") for key in extended)
            extended = {}
        if size > largest_member:
            raise ShardError(
                f"its member {name} has {size:,} bytes, over the limit of {largest_member:,}; "
                "if that is right, raise the dataset's limits.member_mb"
            )
        data = read(size)
        if len(data) + len(read(-size % BLOCK)) < size + -size % BLOCK:
            raise ShardError(f"is cut short inside its member {name}")
        if kind != b"5" and not name.endswith("/"):
            yield Member(name, data if regular else None)
    if empty_blocks < 2:
        raise ShardError("is cut short: the end-of-archive marker is missing")
