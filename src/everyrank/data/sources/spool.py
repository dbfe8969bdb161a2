"""Holds every sample on disk, compressed, until the splits are known."""

import os
import struct
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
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
from everyrank.utils.storage import Record

Transform = Callable[[codec.Sample], codec.Sample]
SplitKeys = Callable[[Item, str | None, int], dict[str, str]]
"""Gives the fields that the split needs, from an item, its file and its class."""

_ROW, _ORIGIN = struct.Struct("<QQQiB"), struct.Struct("<IQ?")
_ROW_DTYPE = np.dtype(
    [("length", "<u8"), ("identity", "<u8"), ("content", "<u8"), ("label", "<i4"), ("split", "u1")]
)
_BYTES_AT_ONCE = 1 << 22
_KEYS_AT_ONCE = 256
FRAMES, _ROWS, _SIZES = "frames", "rows.npy", "sizes.npy"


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
    """The splits depend on how many samples turn out readable, so all are read first.

    Add samples with `read` and `append`, and then call `finish`.
    """

    rows: np.ndarray
    origins: Origins

    def __init__(self, frames: BinaryIO, cores: int) -> None:
        self.rejected: list[Rejected] = []
        self.field_counts: Counter[str] = Counter()
        self.split_keys: dict[str, list[str]] = defaultdict(list)
        self.cells: dict[int, Mapping[str, str]] = {}
        """By key, the `Origin.cells` of the samples that have any."""
        self._frames, self._cores = frames, cores
        self._rows, self._origins, self._sizes = bytearray(), bytearray(), array("Q")
        self._files: dict[str | None, int] = {}
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._decompressor = zstandard.ZstdDecompressor()

    def __len__(self) -> int:
        return len(self._sizes) + len(self._waiting)

    def read(self, source: Source, split_keys: SplitKeys, name: str) -> None:
        progress, seen = Progress(f"shard {name}", source.count, "sample"), Counter[str | None]()
        for item in source.items:
            progress.advance()
            if not isinstance(item, Item):
                seen[None] += 1
                self.rejected.append(item)
                continue
            if (origin := item.origin) is None:
                file = named if isinstance(named := item.fields.get("source"), str) else None
                seen[file] += 1
                origin = Origin(file, seen[file], is_whole_file=bool(file))
            self._add(item, origin, split_keys)

    def _add(self, item: Item, origin: Origin, split_keys: SplitKeys) -> None:
        key, label = len(self), _class_of(item)
        try:
            keys = split_keys(item, origin.file, label)
            content = codec.encode(0, item.fields | keys if keys else item.fields)
        except BadFile as error:
            self.rejected.append(Rejected.of(str(origin), error))
            return
        self._rows += _row(key, item, label)
        file = self._number_of(origin.file)
        self._origins += _ORIGIN.pack(file, origin.row or 1, origin.is_whole_file)
        if origin.cells:
            self.cells[key] = origin.cells
        self.field_counts.update(item.fields.keys())
        for field, value in keys.items():
            self.split_keys[field].append(sys.intern(value))
        self._hold([content])

    def _number_of(self, file: str | None) -> int:
        return self._files.setdefault(file, len(self._files))

    def _hold(self, contents: list[bytes]) -> None:
        """Take encoded samples, whatever their keys."""
        self._waiting += contents
        self._waiting_bytes += sum(map(len, contents))
        if self._waiting_bytes >= _BYTES_AT_ONCE:
            self._compress()

    def _compress(self) -> None:
        contents = codec.with_keys(self._waiting, len(self._sizes))
        self._waiting, self._waiting_bytes = [], 0
        frames = compress_each(contents, self._cores)
        self._frames.writelines(frames)
        self._sizes.extend(map(len, frames))

    def finish(self) -> None:
        if self._waiting:
            self._compress()
        self._frames.flush()
        self.rows = np.frombuffer(self._rows, _ROW_DTYPE)
        self.origins = Origins(np.frombuffer(self._origins, ORIGIN_ROW), list(self._files))
        self._ends = np.cumsum(np.frombuffer(self._sizes, np.uint64))

    def save(self, folder: Path) -> Record:
        """Put what `append` needs beside the frames, and return the rest."""
        np.save(folder / _ROWS, self.rows)
        np.save(folder / _SIZES, self._sizes)
        self.origins.write(folder)
        return {
            "rejected": list(map(astuple, self.rejected)),
            "field_counts": self.field_counts,
            "split_keys": self.split_keys,
        }

    def append(self, folder: Path, saved: Record, name: str) -> None:
        """Add the samples of another job's spool. Their keys change, and so do their frames."""
        origins, sizes = Origins.read(folder), np.load(folder / _SIZES)
        assert origins
        files = np.array([self._number_of(file) for file in origins.files], np.uint32)
        origins.rows["file"] = files[origins.rows["file"]]
        self._origins += origins.rows.tobytes()
        self._rows += np.load(folder / _ROWS).tobytes()
        self.rejected += [Rejected(*entry) for entry in saved["rejected"]]
        self.field_counts.update(saved["field_counts"])
        for field, values in saved["split_keys"].items():
            self.split_keys[field] += map(sys.intern, values)
        progress = Progress(f"join {name}", len(sizes), "sample")
        with (folder / FRAMES).open("rb") as frames:
            for size in map(int, sizes):
                self._hold([self._decompressor.decompress(frames.read(size))])
                progress.advance()

    def sample(self, key: int) -> codec.Sample:
        size = self._sizes[key]
        frame = os.pread(self._frames.fileno(), size, self._ends.item(key) - size)
        fields = codec.decode(self._decompressor.decompress(frame))
        del fields[codec.KEY]
        return fields

    def frames(self, keys: np.ndarray, transform: Transform | None, name: str) -> Iterator[bytes]:
        """Yield the compressed frames of these samples."""
        compress, descriptor = compressor().compress, self._frames.fileno()
        progress = Progress(f"write {name}", len(keys), "sample")
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            progress.advance(len(some))
            for key, end in zip(some.tolist(), self._ends[some].tolist(), strict=True):
                if transform:
                    yield compress(codec.encode(key, transform(self.sample(key))))
                else:
                    yield os.pread(descriptor, self._sizes[key], end - self._sizes[key])
