"""Time and peak memory of sharding, audit and one epoch of training, at two sizes of data."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from common import SCRIPTS, command, write_study
from meshes import write_mesh_shards

MESHES_IN_SHARD, SHARDS_IN_GIGABYTE = 2500, 20  # Before compression.


def measure(arguments: list[str]) -> tuple[float, float]:
    """Return seconds, and the peak of the largest process's resident memory in MB."""
    started, peak = time.perf_counter(), 0
    job = psutil.Popen(arguments, stdout=subprocess.DEVNULL)
    while job.poll() is None:
        try:
            processes = [job, *job.children(recursive=True)]
            peak = max(peak, *(process.memory_info().rss for process in processes))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    if job.returncode:
        raise SystemExit(f"failed: {arguments}")
    return time.perf_counter() - started, peak / 1e6


def measure_stages(gigabytes: float) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_mesh_shards(folder / "source", round(gigabytes * SHARDS_IN_GIGABYTE), MESHES_IN_SHARD)
        existing = {"kind": "meshes", "source": folder / "source"}
        task = f"{SCRIPTS.parent}/examples/mesh_task.py:MeshTask"
        experiment = {"task": task, "dataset": "own", "epochs": 1, "model": {"points": 16}}
        datasets = {"existing": existing, "own": existing | {"repack": True}}
        study = write_study(folder, datasets, {"train": experiment | {"cache_mb": 0}})
        return {
            "audit in place": measure(command("audit", study, "existing", ranks=2)),
            "shard": measure(command("shard", study, "own")),
            "audit": measure(command("audit", study, "own", ranks=2)),
            "train one epoch": measure(command("train", study, "train", ranks=2)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs=2, default=(0.5, 5))
    sizes = parser.parse_args().gigabytes
    small, large = map(measure_stages, sizes)
    print(f"| Stage | {sizes[0]:g} GB | {sizes[1]:g} GB | Time ratio | Memory ratio |")
    print("| --- " * 5 + "|")
    for stage, (seconds, memory) in small.items():
        more_seconds, more_memory = large[stage]
        print(
            f"| {stage} | {seconds:.1f} s, {memory:.0f} MB | {more_seconds:.1f} s, "
            f"{more_memory:.0f} MB | {more_seconds / seconds:.1f} | {more_memory / memory:.2f} |"
        )


if __name__ == "__main__":
    main()
