"""Holds every sample on disk, compressed, until the splits are known."""

import os
import re
import struct
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
import zstandard

from everyrank.data.shards import codec
from everyrank.data.shards.writer import compress_each, compressor
from everyrank.data.sources.base import Batch, Item, Origin, Rejected, Source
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

_CHECKSUM = re.compile("[0-9a-f]{16}|[0-9a-f]{64}")
_ROW, _ORIGIN = struct.Struct("<QQQiB"), struct.Struct("<IQ?")
_ROW_DTYPE = np.dtype(
    [("length", "<u8"), ("identity", "<u8"), ("content", "<u8"), ("label", "<i4"), ("split", "u1")]
)
_BYTES_AT_ONCE = 1 << 22
_KEYS_AT_ONCE = 256
FRAMES, _ROWS, _SIZES = "frames", "rows.npy", "sizes.npy"


def _content(item: Item) -> int:
    return (
        codec.content_hash(codec.inputs_of(item.fields)) if item.content is None else item.content
    )


def _class_of(item: Item) -> int:
    return _as_class(item.fields.get("label") if item.label is None else item.label)


def _as_class(label: object) -> int:
    return int(label) if isinstance(label, int | np.integer) and 0 <= label < 2**31 else NO_LABEL


def _split_number(split: str | None) -> int:
    if split not in (None, *SPLITS):
        raise DataError(f"'{split}' is not a split; {suggest(split, SPLITS)}")
    return SPLITS.index(split) if split else UNASSIGNED


def _keys_of_rows(
    batch: Batch, labels: list[int], split_keys: SplitKeys
) -> tuple[dict[int, dict[str, str]], dict[int, Rejected]]:
    """Return, by place, the split's keys of the good rows, and the bad rows."""
    good, bad, known = {}, dict(batch.rejected), dict[tuple[Any, ...], dict[str, str]]()
    for place, values in enumerate(zip(labels, *batch.records.values(), strict=True)):
        if place in bad:
            continue
        if values not in known:
            item = batch.item(place)
            try:
                known[values] = split_keys(item, batch.file, labels[place])
            except BadFile as error:
                bad[place] = Rejected.of(str(item.origin), error)
                continue
        good[place] = known[values]
    return good, bad


def _identity(name: str) -> int:
    """A checksum is its own hash."""
    if _CHECKSUM.fullmatch(name):
        return int(name[:16], 16)
    return xxhash.xxh3_64_intdigest(name.encode(errors="backslashreplace"))


def _row(key: int, item: Item, label: int) -> bytes:
    return _ROW.pack(
        item.length,
        _identity(item.identity) if item.identity else key,
        _content(item),
        label,
        _split_number(item.split),
    )


class SampleBuffer:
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
        self._waiting_bytes = self._compressed = 0
        self._thread = ThreadPoolExecutor(1)
        self._compressing: Future[list[bytes]] | None = None
        self._decompressor = zstandard.ZstdDecompressor()

    def __len__(self) -> int:
        return self._compressed + len(self._waiting)

    def read(self, source: Source, split_keys: SplitKeys, name: str) -> None:
        progress, seen = Progress(f"shard {name}", source.count, "sample"), Counter[str | None]()
        for item in source.items:
            if isinstance(item, Batch):
                self._add_batch(item, split_keys)
                progress.advance(len(item.contents))
                continue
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

    def _add_batch(self, batch: Batch, split_keys: SplitKeys) -> None:
        """Do what `_add` would do for each of its items."""
        distinct = {label: _as_class(label) for label in set(batch.fields["label"])}
        labels = list(map(distinct.__getitem__, batch.fields["label"]))
        keys, bad = _keys_of_rows(batch, labels, split_keys)
        self.rejected += [bad[place] for place in sorted(bad)]
        if not (good := list(keys)):
            return
        rows, origins = np.zeros(len(good), _ROW_DTYPE), np.zeros(len(good), ORIGIN_ROW)
        rows["length"], rows["split"] = 1, _split_number(batch.split)
        rows["identity"], rows["label"] = len(self) + np.arange(len(good)), np.array(labels)[good]
        rows["content"] = np.array(batch.contents, np.uint64)[good]
        origins["file"], origins["row"] = self._number_of(batch.file), np.add(good, batch.first_row)
        self._rows += rows.tobytes()
        self._origins += origins.tobytes()
        for key, place in enumerate(good if batch.cells else (), len(self)):
            if batch.cells[place]:
                self.cells[key] = batch.cells[place]
        self.field_counts.update(dict.fromkeys(batch.fields, len(good)))
        columns = {
            field: values[good] if isinstance(values, np.ndarray) else [values[p] for p in good]
            for field, values in batch.fields.items()
        }
        for field in keys[good[0]]:
            columns[field] = [sys.intern(of_row[field]) for of_row in keys.values()]
            self.split_keys[field] += columns[field]
        self._hold(codec.encode_each(columns))

    def _number_of(self, file: str | None) -> int:
        return self._files.setdefault(file, len(self._files))

    def _hold(self, contents: list[bytes]) -> None:
        """Take encoded samples, whatever their keys."""
        self._waiting += contents
        self._waiting_bytes += sum(map(len, contents))
        if self._waiting_bytes >= _BYTES_AT_ONCE:
            self._compress()

    def _compress(self) -> None:
        """A thread does it, while further samples are read."""
        contents = codec.with_keys(self._waiting, self._compressed)
        self._compressed += len(contents)
        self._waiting, self._waiting_bytes = [], 0
        self._write_frames()
        self._compressing = self._thread.submit(compress_each, contents, self._cores)

    def _write_frames(self) -> None:
        if self._compressing:
            frames, self._compressing = self._compressing.result(), None
            self._frames.writelines(frames)
            self._sizes.extend(map(len, frames))

    def finish(self) -> None:
        if self._waiting:
            self._compress()
        self._write_frames()
        self._thread.shutdown()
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
        """Add the samples of another job's buffer. Their keys change, and so do their frames."""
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
