"""Holds every sample on disk, compressed, until the splits are known."""

import os
import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np
import zstandard

from everyrank.data.shards import codec
from everyrank.data.shards.writer import compress_each, compressor
from everyrank.data.sources.base import Item, Origin, Rejected, Source
from everyrank.data.sources.labels import NO_LABEL
from everyrank.data.sources.origins import ORIGIN_ROW, Origins
from everyrank.data.sources.settings import SPLITS
from everyrank.data.sources.splits import UNASSIGNED
from everyrank.utils.errors import BadFile, DataError, suggest
from everyrank.utils.progress import Progress

Transform = Callable[[codec.Sample], codec.Sample]
SplitKeys = Callable[[Item, str | None, int], dict[str, str]]
"""Gives the fields that the split needs, from an item, its file and its class."""

_ROW, _ORIGIN = struct.Struct("<QQQiB"), struct.Struct("<IQ?")
_ROW_DTYPE = np.dtype(
    [("length", "<u8"), ("identity", "<u8"), ("content", "<u8"), ("label", "<i4"), ("split", "u1")]
)
_BYTES_AT_ONCE = 1 << 22


def _content(item: Item) -> int:
    if item.content is not None:
        return item.content
    fields = {field: value for field, value in item.fields.items() if field != "source"}
    return codec.content_hash(fields or item.fields)


def _class_of(item: Item) -> int:
    label = item.fields.get("label") if item.label is None else item.label
    return int(label) if isinstance(label, int | np.integer) and 0 <= label < 2**31 else NO_LABEL


def _row(key: int, item: Item, label: int) -> bytes:
    if item.split not in (None, *SPLITS):
        raise DataError(f"'{item.split}' is not a split; {suggest(item.split, SPLITS)}")
    return _ROW.pack(
        item.length,
        int(item.identity[:16], 16) if item.identity else key,
        _content(item),
        label,
        SPLITS.index(item.split) if item.split else UNASSIGNED,
    )


class Spool:
    """The splits depend on how many samples turn out readable, so all are read first."""

    def __init__(
        self, source: Source, split_keys: SplitKeys, frames: BinaryIO, name: str, cores: int
    ) -> None:
        self.rejected: list[Rejected] = []
        self.field_counts: Counter[str] = Counter()
        self.split_keys: dict[str, list[str]] = defaultdict(list)
        self.cells: dict[int, Mapping[str, str]] = {}
        """By key, the `Origin.cells` of the samples that have any."""
        self._frames, self._cores = frames, cores
        self._rows, self._origins, self._ends = bytearray(), bytearray(), bytearray(8)
        self._files: dict[str | None, int] = {}
        self._decompressor = zstandard.ZstdDecompressor()
        progress = Progress(f"shard {name}", source.count, "sample")
        self._write(self._encoded(source, split_keys, progress))
        self.rows = np.frombuffer(self._rows, _ROW_DTYPE)
        self.origins = Origins(np.frombuffer(self._origins, ORIGIN_ROW), list(self._files))
        self._offsets = np.frombuffer(self._ends, "<u8")

    def _encoded(
        self, source: Source, split_keys: SplitKeys, progress: Progress
    ) -> Iterator[bytes]:
        key, seen = 0, Counter[str | None]()
        for item in source.items:
            progress.advance()
            if not isinstance(item, Item):
                seen[None] += 1
                self.rejected.append(item)
                continue
            if (origin := item.origin) is None:
                file = name if isinstance(name := item.fields.get("source"), str) else None
                seen[file] += 1
                origin = Origin(file, seen[file], is_whole_file=bool(file))
            label = _class_of(item)
            try:
                keys = split_keys(item, origin.file, label)
                content = codec.encode(key, item.fields | keys if keys else item.fields)
            except BadFile as error:
                self.rejected.append(Rejected.of(str(origin), error))
                continue
            self._rows += _row(key, item, label)
            self._note_origin(key, origin)
            self.field_counts.update(item.fields.keys())
            for field, value in keys.items():
                self.split_keys[field].append(sys.intern(value))
            key += 1
            yield content

    def _note_origin(self, key: int, origin: Origin) -> None:
        file = self._files.setdefault(origin.file, len(self._files))
        self._origins += _ORIGIN.pack(file, origin.row or 1, origin.is_whole_file)
        if origin.cells:
            self.cells[key] = origin.cells

    def _write(self, contents: Iterator[bytes]) -> None:
        waiting: list[bytes] = []
        waiting_bytes = 0
        for content in contents:
            waiting.append(content)
            waiting_bytes += len(content)
            if waiting_bytes >= _BYTES_AT_ONCE:
                self._compress(waiting)
                waiting, waiting_bytes = [], 0
        if waiting:
            self._compress(waiting)
        self._frames.flush()

    def _compress(self, contents: list[bytes]) -> None:
        for frame in compress_each(contents, self._cores):
            self._frames.write(frame)
            self._ends += self._frames.tell().to_bytes(8, "little")

    def _frame(self, key: int) -> bytes:
        start, end = self._offsets.item(key), self._offsets.item(key + 1)
        return os.pread(self._frames.fileno(), end - start, start)

    def sample(self, key: int) -> codec.Sample:
        fields = codec.decode(self._decompressor.decompress(self._frame(key)))
        del fields[codec.KEY]
        return fields

    def frames(
        self, keys: np.ndarray, transform: Transform | None, name: str
    ) -> Iterator[tuple[int, int, bytes]]:
        """Yield each sample's key, length and compressed frame, as `write_split` takes them."""
        compress, lengths = compressor().compress, self.rows["length"]
        progress = Progress(f"write {name}", len(keys), "sample")
        for key in map(int, keys):
            progress.advance()
            if transform:
                frame = compress(codec.encode(key, transform(self.sample(key))))
            else:
                frame = self._frame(key)
            yield key, lengths.item(key), frame
