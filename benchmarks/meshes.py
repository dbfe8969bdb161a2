"""Writes shards of pickled meshes, as a lab's own scripts do."""

import pickle
from pathlib import Path

import numpy as np
import zstandard

from everyrank.data.shards import tar


def _sheet(side: int, frames: int, random: np.random.Generator) -> dict:
    """A rippling sheet with its vertices numbered at random. It compresses about as scans do."""
    numbers = random.permutation(side * side).astype(np.int32).reshape(side, side)
    a, b, c, d = numbers[:-1, :-1], numbers[:-1, 1:], numbers[1:, :-1], numbers[1:, 1:]
    faces = np.stack([a, b, c, b, d, c], axis=-1).reshape(-1, 3)
    rest = np.empty((side * side, 3), np.float32)
    rest[numbers.ravel()] = np.indices((side, side, 1)).reshape(3, -1).T / side
    moved = rest + 0.01 * random.random((frames, *rest.shape), np.float32)
    return {"vertices": moved if frames > 1 else moved[0], "faces": faces, "caption": "a sheet"}


def write_mesh_shards(folder: Path, shards: int, meshes_in_each: int, large: bool = False) -> None:
    """A mesh has 20 KB, or if `large`, 1 MB in 32 frames."""
    folder.mkdir()
    random, shape = np.random.default_rng(0), (50, 32) if large else (24, 1)
    for number in range(shards):
        compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
        with compressor.stream_writer((folder / f"shard_{number}.tar.zst").open("wb")) as file:
            for index in range(meshes_in_each):
                mesh = pickle.dumps(_sheet(*shape, random))
                file.write(tar.pack(f"{number}_{index}.pkl", mesh))
            file.write(tar.END_OF_ARCHIVE)
