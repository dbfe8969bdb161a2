"""Time and peak memory of sharding, audit and one epoch of training, at two sizes of data.

With --long-run: the time of a step and the size of a checkpoint, early and late in a long run.
"""

import argparse
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import SCRIPTS, command, run, run_folder, write_study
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


def long_run(steps: int) -> None:
    """Watch a tiny model's checkpoints appear. Each of its steps is an epoch with an evaluation."""
    with tempfile.TemporaryDirectory() as temporary:
        mlp = {"task": "mlp", "dataset": "rows", "steps": steps}
        datasets = {"rows": {"kind": "table", "source": "demo-table"}}
        study = write_study(Path(temporary), datasets, {"long": mlp})
        run("shard", study, "rows")
        job = psutil.Popen(command("train", study, "long"), stdout=subprocess.DEVNULL)
        seen: dict[int, tuple[float, int, int]] = {}
        while job.poll() is None:
            for folder in sorted(run_folder(study, "long").glob("checkpoints/step-*"))[-1:]:
                with suppress(FileNotFoundError, psutil.NoSuchProcess):  # Replaced, or ended.
                    size = sum(file.stat().st_size for file in folder.iterdir())
                    used = (sum(job.cpu_times()[:2]), size, job.memory_info().rss)
                    seen.setdefault(int(folder.name.split("-")[1]), used)
            time.sleep(0.2)
    if job.returncode:
        raise SystemExit("the long run failed")
    print("| Steps | Processor time a step | A checkpoint | Memory |\n" + "| --- " * 4 + "|")
    for tenth in (0, 4, 9):
        first, *_, last = (s for s in seen if tenth * steps / 10 < s <= (tenth + 1) * steps / 10)
        each = (seen[last][0] - seen[first][0]) / (last - first)
        _, size, memory = seen[last]
        sizes = f"{size:,} bytes | {memory / 1e6:.0f} MB"
        print(f"| {first:,} to {last:,} | {1000 * each:.2f} ms | {sizes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs=2, default=(0.5, 5))
    parser.add_argument("--long-run", type=int, nargs="?", const=200_000, metavar="STEPS")
    arguments = parser.parse_args()
    if arguments.long_run:
        return long_run(arguments.long_run)
    sizes = arguments.gigabytes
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
