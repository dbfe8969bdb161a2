"""The audit of existing shards, of small meshes and of large ones."""

import json
from argparse import Namespace
from pathlib import Path

from common import run, write_study
from meshes import write_mesh_shards

from everyrank import load_study
from suites import Race, Rival, bring_into_memory, peer

_SHARDS = 16
_MESHES_IN_SHARD = {"small": 4000, "large": 200}


def races(folder: Path, options: Namespace) -> list[Race]:
    for size, meshes in _MESHES_IN_SHARD.items():
        write_mesh_shards(folder / size, _SHARDS, meshes, large=size == "large")
    datasets = {
        size: {"kind": "meshes", "source": folder / size, "expect_samples": _SHARDS * meshes}
        for size, meshes in _MESHES_IN_SHARD.items()
    }
    study = write_study(folder, datasets, {})

    def audit(size: str) -> float:
        bring_into_memory(folder / size)
        run("audit", study, size, ranks=2)
        record = json.loads(load_study(study).layout.audit(size).read_text())
        return datasets[size]["expect_samples"] / record["seconds"]

    def read(way: str, size: str, processes: int) -> float:
        bring_into_memory(folder / size)
        expected = datasets[size]["expect_samples"]
        return peer("existing_shards", way, folder / size, expected, processes)

    small = [
        Rival("a `tarfile` and `pickle` loop", lambda: read("tarfile", "small", 1)),
        Rival("that loop in 2 processes", lambda: read("tarfile", "small", 2)),
        Rival("webdataset in 2 processes", lambda: read("webdataset", "small", 2)),
        Rival("bare zstd in 2 processes", lambda: read("zstd", "small", 2)),
    ]
    large = [Rival("bare zstd in 2 processes", lambda: read("zstd", "large", 2))]
    return [
        Race("Audit of 20 KB meshes", "meshes/s", lambda: audit("small"), small),
        Race("Audit of 1 MB meshes", "meshes/s", lambda: audit("large"), large),
    ]
