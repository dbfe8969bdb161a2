"""Meshes: `vertices` (V x 3, or T x V x 3), `faces` (F x 3) and a `caption`, maybe empty."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from everyrank.errors import ShardError, bullets
from everyrank.shards.reader import ShardDataset
from everyrank.shards.zstd import CompressedTar
from everyrank.sources.base import Item, Rejected, Source
from everyrank.sources.listing import only_shards
from everyrank.sources.meshes.pickled import read_shard
from everyrank.sources.own_splits import OwnSplits
from everyrank.study.datasets import Meshes


def open_bundled(dataset: Meshes) -> Source:
    from everyrank.sources.meshes.demo import COUNT, animated_meshes

    return Source(animated_meshes(), COUNT)


def _repacked(dataset: Meshes, shards: dict[str, Path]) -> Iterator[Item | Rejected]:
    damaged, own_splits = [], OwnSplits(shards)
    for name, path in shards.items():
        archive = CompressedTar(path, dataset.limits)
        try:
            yield from read_shard(name, archive, dataset.limits, own_splits.of(name), identify=True)
        except ShardError as error:
            damaged.append(f"{path}: {error}")
    if damaged:
        # Not a matter for on_bad_file: nobody can say how many samples a damaged shard has lost.
        raise ShardError(f"damaged shards:{bullets(damaged)}\nRestore them from a copy.")


def open_files(dataset: Meshes, files: dict[str, Path]) -> Source:
    if shards := only_shards(files):
        return Source(_repacked(dataset, shards))
    from everyrank.sources.meshes.files import open_mesh_files

    return open_mesh_files(dataset, files)


def describe_training(train: ShardDataset) -> dict[str, Any]:
    return {}
