"""A shuffled epoch through a DataLoader, of images and of meshes."""

from argparse import Namespace
from pathlib import Path

from common import write_study
from meshes import write_mesh_shards

from suites import Race, Rival, bring_into_memory, peer, shard


def _race(study: Path, dataset: str, work: str) -> Race:
    shards, copy = shard(study, dataset), study.parent / f"litdata-{dataset}"
    peer("shuffled", "convert", shards, copy)

    def read(way: str, files: Path) -> float:
        bring_into_memory(files)
        return peer("shuffled", way, shards, copy)

    litdata = Rival("litdata", lambda: read("litdata", copy))
    return Race(work, "samples/s", lambda: read("everyrank", shards), [litdata])


def races(folder: Path, options: Namespace) -> list[Race]:
    write_mesh_shards(folder / "source", shards=8, meshes_in_each=5000)
    meshes = {"kind": "meshes", "source": folder / "source", "repack": True, "split": {"train": 1}}
    images = {"kind": "images", "source": options.fashion_mnist}
    study = write_study(folder, {"images": images, "meshes": meshes}, {})
    return [
        _race(study, "images", "Shuffled images"),
        _race(study, "meshes", "Shuffled 20 KB meshes"),
    ]
