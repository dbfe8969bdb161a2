"""Writes one split: a tar whose every sample is a zstd frame of its own, and their index."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import zstandard

from everyrank.data.shards import tar
from everyrank.data.shards.manifest import INDEX, INDEX_ROW, Manifest, Shard
from everyrank.utils.storage import Record, digest_of, sha256_of


def compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(level=3, write_checksum=True)


def compress_each(contents: Sequence[bytes | memoryview], cores: int) -> list[bytes]:
    """Return one frame for each. A frame is one thread's work, so its bytes never vary."""
    frames = compressor().multi_compress_to_buffer([*contents], threads=cores)
    return [frames[place].tobytes() for place in range(len(frames))]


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
    fingerprint, unpacked_bytes = hashlib.sha256(), 0
    decompress = zstandard.ZstdDecompressor().decompress
    remaining, position = iter(frames), 0
    shards: list[Shard] = []
    while position < count:
        path, offset = folder / f"shard_{len(shards):06}.tar.zst", 0
        sizes, crcs = list[int](), list[int]()
        with path.open("wb") as file:
            for _ in range(min(count - position, shard_samples)):
                frame = next(remaining)
                # Hashing the content leaves the fingerprint free of shard sizes and zstd's version.
                content = decompress(frame)
                fingerprint.update(content)
                unpacked_bytes += len(content)
                sizes.append(len(frame))
                crcs.append(zlib.crc32(frame))
                offset += file.write(frame)
                if offset >= shard_bytes:
                    break
            offset += file.write(compressor().compress(tar.END_OF_ARCHIVE))
        rows = index[position : position + len(sizes)]
        rows["offset"], rows["size"] = np.cumsum(sizes) - sizes, sizes
        rows["shard"], rows["crc32"] = len(shards), crcs
        position += len(sizes)
        shards.append(Shard(path.name, len(sizes), offset, sha256_of(path)))
    np.save(folder / INDEX, index)
    index_sha256 = sha256_of(folder / INDEX)
    manifest = Manifest(count, unpacked_bytes, fingerprint.hexdigest(), index_sha256, shards)
    manifest.write(folder)
    return manifest


def write_view(
    folder: Path, whole: Path, positions: np.ndarray, encoding: Record | None
) -> Manifest:
    """Write a split that has no shards of its own, and indexes some samples of another."""
    stored, index = Manifest.read(whole), np.load(whole / INDEX)[positions]
    folder.mkdir(parents=True)
    np.save(folder / INDEX, index)
    counts = np.bincount(index["shard"], minlength=len(stored.shards)).tolist()
    manifest = Manifest(
        len(index),
        stored.unpacked_bytes * len(index) // stored.samples,
        digest_of(
            [stored.fingerprint, hashlib.sha256(index["key"].tobytes()).hexdigest(), encoding]
        ),
        sha256_of(folder / INDEX),
        [
            replace(shard, name=os.path.relpath(whole / shard.name, folder), samples=count)
            for shard, count in zip(stored.shards, counts, strict=True)
        ],
        encoding,
    )
    manifest.write(folder)
    return manifest
