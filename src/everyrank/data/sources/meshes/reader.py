"""Reads `kind: meshes`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.zstd import CompressedTar
from everyrank.data.sources.base import Item, Reader, Rejected, Source
from everyrank.data.sources.listing import only_shards
from everyrank.data.sources.meshes.pickled import read_shard
from everyrank.data.sources.meshes.settings import Meshes
from everyrank.data.sources.named_splits import NamedSplits
from everyrank.utils.errors import ShardError, bullets
from everyrank.utils.panels import Panel


def _repacked(dataset: Meshes, shards: dict[str, Path]) -> Iterator[Item | Rejected]:
    damaged, named_splits = [], NamedSplits(shards)
    for name, path in shards.items():
        archive = CompressedTar(path, dataset.limits)
        try:
            yield from read_shard(
                name, archive, dataset.limits, named_splits.of(name), identify=True
            )
        except ShardError as error:
            damaged.append(f"{path}: {error}")
    if damaged:
        # Not a matter for on_bad_file: nobody can say how many samples a damaged shard has lost.
        raise ShardError(f"damaged shards:{bullets(damaged)}\nRestore them from a copy.")


class MeshesReader(Reader):
    dataset: Meshes
    samples_shown = 6

    def open_bundled(self) -> Source:
        from everyrank.data.sources.meshes.demo import COUNT, animated_meshes

        return Source(animated_meshes(), COUNT)

    def open_files(self, files: dict[str, Path]) -> Source:
        if shards := only_shards(files):
            return Source(_repacked(self.dataset, shards), files_read=shards)
        from everyrank.data.sources.meshes.files import open_mesh_files

        return open_mesh_files(self, files)

    def read_shard(self, name: str, archive: CompressedTar) -> Iterator[Item | Rejected]:
        return read_shard(name, archive, self.dataset.limits)

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        from everyrank.data.sources.meshes.preview import picture_of

        return Panel(pictures=[picture_of(sample) for sample in samples])
