"""Holds every sample on disk, compressed, until the splits are known."""

import os
import struct
from collections import Counter
from typing import BinaryIO

import numpy as np
import zstandard

from everyrank.data.shards import codec
from everyrank.data.shards.writer import compress_each
from everyrank.data.sources.base import Item, Rejected, Source
from everyrank.data.sources.labels import NO_LABEL
from everyrank.data.sources.settings import SPLITS
from everyrank.data.sources.splits import UNASSIGNED
from everyrank.utils.errors import BadFile, DataError, suggest
from everyrank.utils.progress import Progress

_ROW = struct.Struct("<QQQiB")
_ROW_DTYPE = np.dtype(
    [("length", "<u8"), ("identity", "<u8"), ("content", "<u8"), ("label", "<i4"), ("split", "u1")]
)
_BYTES_AT_ONCE = 1 << 22


def _content(item: Item) -> int:
    if item.content is not None:
        return item.content
    fields = {field: value for field, value in item.fields.items() if field != "source"}
    return codec.content_hash(fields or item.fields)


def _row(key: int, item: Item) -> bytes:
    if item.split not in (None, *SPLITS):
        raise DataError(f"'{item.split}' is not a split; {suggest(item.split, SPLITS)}")
    label = item.fields.get("label") if item.label is None else item.label
    is_class = isinstance(label, int | np.integer) and 0 <= label < 2**31
    return _ROW.pack(
        item.length,
        int(item.identity[:16], 16) if item.identity else key,
        _content(item),
        label if is_class else NO_LABEL,
        SPLITS.index(item.split) if item.split else UNASSIGNED,
    )


class Spool:
    """The splits depend on how many samples turn out readable, so all are read first."""

    def __init__(self, source: Source, frames: BinaryIO, label: str, cores: int) -> None:
        self.rejected: list[Rejected] = []
        self.field_counts: Counter[str] = Counter()
        self._frames, self._cores = frames, cores
        self._ends = bytearray(8)
        self._decompressor = zstandard.ZstdDecompressor()
        self.rows = self._read(source, Progress(f"shard {label}", source.count, "sample"))
        self._offsets = np.frombuffer(self._ends, "<u8")

    def _read(self, source: Source, progress: Progress) -> np.ndarray:
        rows, key = bytearray(), 0
        waiting: list[bytes] = []
        waiting_bytes = 0
        for item in source.items:
            progress.advance()
            if not isinstance(item, Item):
                self.rejected.append(item)
                continue
            try:
                waiting.append(codec.encode(key, item.fields))
            except BadFile as error:
                name = item.fields.get("source", f"sample {key + len(self.rejected)}")
                self.rejected.append(Rejected(str(name), str(error)))
                continue
            rows += _row(key, item)
            self.field_counts.update(item.fields.keys())
            key, waiting_bytes = key + 1, waiting_bytes + len(waiting[-1])
            if waiting_bytes >= _BYTES_AT_ONCE:
                self._write(waiting)
                waiting, waiting_bytes = [], 0
        if waiting:
            self._write(waiting)
        self._frames.flush()
        return np.frombuffer(rows, _ROW_DTYPE)

    def _write(self, contents: list[bytes]) -> None:
        for frame in compress_each(contents, self._cores):
            self._frames.write(frame)
            self._ends += self._frames.tell().to_bytes(8, "little")

    def frame(self, key: int) -> bytes:
        start, end = self._offsets.item(key), self._offsets.item(key + 1)
        return os.pread(self._frames.fileno(), end - start, start)

    def sample(self, key: int) -> codec.Sample:
        fields = codec.decode(self._decompressor.decompress(self.frame(key)))
        del fields[codec.KEY]
        return fields
