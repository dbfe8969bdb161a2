"""Writes one split: a tar whose every sample is a zstd frame of its own, and their index."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
import zstandard

from everyrank.data.shards import tar
from everyrank.data.shards.manifest import INDEX, INDEX_ROW, Manifest, Shard
from everyrank.utils.storage import Record, digest_of, sha256_of

_CHUNK = 1 << 18


def compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(level=3, write_checksum=True)


def compress_each(contents: Sequence[bytes | memoryview], cores: int) -> list[bytes]:
    """Return one frame for each. A frame is one thread's work, so its bytes never vary."""
    frames = compressor().multi_compress_to_buffer([*contents], threads=cores)
    return [frames[place].tobytes() for place in range(len(frames))]


class _Fingerprint:
    """Hashing the content leaves the fingerprint free of shard sizes and zstd's version."""

    def __init__(self) -> None:
        self.sha256, self.unpacked_bytes = hashlib.sha256(), 0

    def add(self, file: BinaryIO) -> None:
        decompressor = zstandard.ZstdDecompressor()
        content = decompressor.stream_reader(file, read_across_frames=True, closefd=False)
        while chunk := content.read(_CHUNK):
            self.sha256.update(chunk)
            self.unpacked_bytes += len(chunk)


def _write_frames(path: Path, frames: Iterable[bytes], most_bytes: float) -> tuple[list[int], ...]:
    """Return the size and the CRC of each frame that was taken."""
    sizes, crcs, written = list[int](), list[int](), 0
    with path.open("wb") as file:
        for frame in frames:
            sizes.append(len(frame))
            crcs.append(zlib.crc32(frame))
            written += file.write(frame)
            if written >= most_bytes:
                break
    assert sizes, "each key has a frame"
    zstandard.decompress(frame)  # The fingerprint's stream notices a cut in any but the last.
    return sizes, crcs


def _finish_shard(path: Path, samples: int, fingerprint: _Fingerprint) -> Shard:
    with path.open("r+b") as file:
        fingerprint.add(file)
        file.write(compressor().compress(tar.END_OF_ARCHIVE))
    return Shard(path.name, samples, path.stat().st_size, sha256_of(path))


def write_split(
    folder: Path,
    keys: np.ndarray,
    lengths: np.ndarray,
    frames: Iterable[bytes],
    shard_samples: int,
    shard_bytes: float,
) -> Manifest:
    """Write samples, given their keys, their lengths and their compressed frames."""
    folder.mkdir(parents=True)
    count, index = len(keys), np.zeros(len(keys), INDEX_ROW)
    index["key"], index["length"] = keys, lengths
    fingerprint, remaining, position = _Fingerprint(), iter(frames), 0
    finishing: list[Future[Shard]] = []
    # One thread hashes the shards, in order, while the next is written.
    with ThreadPoolExecutor(1) as thread:
        while position < count:
            path = folder / f"shard_{len(finishing):06}.tar.zst"
            sizes, crcs = _write_frames(path, islice(remaining, shard_samples), shard_bytes)
            rows = index[position : position + len(sizes)]
            rows["offset"], rows["size"] = np.cumsum(sizes) - sizes, sizes
            rows["shard"], rows["crc32"] = len(finishing), crcs
            position += len(sizes)
            if finishing:  # Running further ahead could push a shard out of the page cache.
                finishing[-1].result()
            finishing.append(thread.submit(_finish_shard, path, len(sizes), fingerprint))
    shards = [shard.result() for shard in finishing]
    np.save(folder / INDEX, index)
    digests = fingerprint.sha256.hexdigest(), sha256_of(folder / INDEX)
    manifest = Manifest(count, fingerprint.unpacked_bytes, *digests, shards)
    manifest.write(folder)
    return manifest


def frame_hashes(frames: Iterable[bytes]) -> np.ndarray:
    """Hash each sample as it is stored, whatever zstd's version."""
    contents = map(zstandard.ZstdDecompressor().decompress, frames)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), "<u8")


def write_view(
    folder: Path, whole: Path, positions: np.ndarray, content: bytes, encoding: Record | None
) -> Manifest:
    """Write a split that has no shards of its own, and indexes some samples of another.

    `content` stands for those samples in the fingerprint.
    """
    stored, index = Manifest.read(whole), np.load(whole / INDEX)[positions]
    folder.mkdir(parents=True)
    np.save(folder / INDEX, index)
    counts = np.bincount(index["shard"], minlength=len(stored.shards)).tolist()
    is_whole = len(index) == stored.samples and encoding == stored.encoding
    manifest = Manifest(
        len(index),
        stored.unpacked_bytes * len(index) // stored.samples,
        stored.fingerprint
        if is_whole
        else digest_of([hashlib.sha256(content).hexdigest(), encoding]),
        sha256_of(folder / INDEX),
        [
            replace(shard, name=os.path.relpath(whole / shard.name, folder), samples=count)
            for shard, count in zip(stored.shards, counts, strict=True)
        ],
        encoding,
    )
    manifest.write(folder)
    return manifest
