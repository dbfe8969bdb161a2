"""How many ranks each run gets, and what its job asks of a cluster."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from everyrank.errors import StudyError
from everyrank.launch.gpus import ranks_that_fit, visible_gpus
from everyrank.study.schema import Run
from everyrank.tasks.settings import Experiment, Resources


def cluster_resources(wanted: Resources) -> dict[str, str | int]:
    """Return the given settings under the names of Snakemake's Slurm executor."""
    named = {
        "slurm_partition": wanted.partition,
        "slurm_account": wanted.account,
        "runtime": wanted.time_minutes,
        "mem_mb": wanted.memory_mb,
    }
    return {name: value for name, value in named.items() if value is not None}


@dataclass(frozen=True)
class Placement:
    cores: int | None
    on_cluster: bool

    def nodes(self, settings: Experiment) -> int:
        """Without a cluster, all of a run's ranks share this machine."""
        return settings.nodes if self.on_cluster else 1

    def ranks(self, run: Run) -> int:
        settings = run.settings
        wanted, split = settings.world_size, settings.tensor_parallel
        if self.on_cluster:  # The machine that plans says nothing about those that run.
            return split if wanted == "auto" else wanted
        most = settings.micro_batches * split if wanted == "auto" else wanted
        if settings.device == "cuda":
            return ranks_that_fit(most, split, len(visible_gpus()) or most)
        if wanted == "auto":
            return ranks_that_fit(
                most, split, (self.cores or os.cpu_count() or 1) // settings.threads
            )
        return wanted

    def threads(self, run: Run) -> int:
        """Return the cores that the job needs on each node."""
        return self.ranks(run) // self.nodes(run.settings) * run.settings.threads

    def resources(self, run: Run) -> dict[str, str | int]:
        settings = run.settings
        ranks, nodes = self.ranks(run), self.nodes(settings)
        resources: dict[str, str | int] = {"ranks": ranks, "machines": nodes}
        resources |= cluster_resources(settings.resources) | {"device": settings.device}
        if self.on_cluster:
            # `mpi` stops the executor from wrapping the job in srun; the launcher calls it itself.
            resources |= {"mpi": "srun", "nodes": nodes, "tasks": nodes}
            resources |= {"gres": f"gpu:{ranks // nodes}"} if settings.device == "cuda" else {}
        return resources

    def refuse_unusable_gpus(self, runs: Iterable[Run], cpu_command: str) -> None:
        for run in runs:
            if run.settings.device != "cuda" or self.on_cluster:
                continue
            if not visible_gpus():
                raise StudyError(
                    f"{run.experiment} is to train on a GPU, and none is visible here. "
                    f"To run on the CPU: {cpu_command}"
                )
            if run.settings.tensor_parallel > len(visible_gpus()):
                raise StudyError(
                    f"{run.experiment} has tensor_parallel: {run.settings.tensor_parallel}, which "
                    f"needs as many GPUs, and {len(visible_gpus())} are visible. Lower it, give "
                    "that experiment device: cpu, or name the other experiments as targets."
                )
