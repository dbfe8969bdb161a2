"""How many ranks each run gets, and what its job asks of a cluster."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from everyrank.study.schema import Run
from everyrank.tasks.keys import Resources
from everyrank.tasks.settings import Experiment, Footprint
from everyrank.utils.errors import StudyError
from everyrank.workflow.launch import cuda_check
from everyrank.workflow.launch.gpus import most_for_one_job, ranks_that_fit, visible_gpus

_MINUTES, _LEAST_MB = 240, 4000
_PYTHON_MB, _CUDA_MB = 1200, 2000  # What a rank takes before it has any model.


def memory_mb(
    settings: Experiment, footprint: Footprint, ranks_on_node: int, nodes: int = 1
) -> int:
    """Estimate a node's host memory."""
    weights, trained, activations = footprint
    rank = _PYTHON_MB * (1 + settings.workers) + 2 * settings.cache_mb
    # A trained weight also has a gradient, an integer sum, two moments and passing copies.
    state = 4 * weights + (0 if settings.device == "cuda" else 28 * trained)
    # Rank 0 holds a checkpoint, and the model and gradients of the parity check.
    first_rank = 4 * weights + 20 * trained
    if settings.shard_weights:  # Each rank saves its part, and one at a time has the whole model.
        state, first_rank = (state + 12 * trained) / (ranks_on_node * nodes), 8 * weights
    rank += state + (_CUDA_MB if settings.device == "cuda" else activations)
    return 100 * math.ceil((_PYTHON_MB + ranks_on_node * rank + first_rank) / 100)


@dataclass(frozen=True)
class Placement:
    cores: int | None
    on_cluster: bool
    profile_defaults: Mapping[str, object] = field(default_factory=dict)

    def nodes(self, run: Run) -> int:
        """Without a cluster, all of a run's ranks share this machine."""
        return run.settings.nodes if self.on_cluster else 1

    def ranks(self, run: Run) -> int:
        settings = run.settings
        wanted, split = settings.world_size, settings.tensor_parallel
        if self.on_cluster:  # The machine that plans says nothing about those that run.
            return split if wanted == "auto" else wanted
        most = settings.micro_batches * split if wanted == "auto" else wanted
        if settings.device == "cuda":
            shares = (
                "world_size" in run.swept if settings.share_gpus is None else settings.share_gpus
            )
            if shares and wanted != "auto":
                return wanted
            return ranks_that_fit(most, split, most_for_one_job() or most)
        if wanted == "auto":
            cores = self.cores or os.cpu_count() or 1
            return ranks_that_fit(most, split, cores // settings.threads)
        return wanted

    def threads(self, run: Run) -> int:
        """Return the cores that the job needs on each node."""
        return self.ranks(run) // self.nodes(run) * (run.settings.threads + run.settings.workers)

    def requests(self, wanted: Resources, estimate_mb: int = 0) -> dict[str, str | int]:
        """Return a job's settings under the names of Snakemake's Slurm executor.

        What is left out falls to the profile. The defaults for time and memory stand here, since
        a second profile would replace those of the first.
        """
        given = str(self.profile_defaults.get("mem_mb"))
        memory = int(given) if given.isdigit() else 0
        if self.on_cluster:
            memory = max(estimate_mb, memory or _LEAST_MB)
        named = {
            "slurm_partition": wanted.partition,
            "slurm_account": wanted.account,
            "runtime": wanted.time_minutes,
            "mem_mb": wanted.memory_mb,
        }
        defaults: dict[str, str | int] = {"mem_mb": memory}
        if "runtime" not in self.profile_defaults:
            defaults["runtime"] = _MINUTES
        return defaults | {name: value for name, value in named.items() if value is not None}

    def resources(self, run: Run, footprint: Footprint | None = None) -> dict[str, str | int]:
        settings, ranks, nodes = run.settings, self.ranks(run), self.nodes(run)
        estimate = memory_mb(settings, footprint or settings.footprint(), ranks // nodes, nodes)
        resources = self.requests(settings.resources, estimate)
        resources |= {
            "ranks_per_node": ranks // nodes,
            "machines": nodes,
            "device": settings.device,
        }
        if self.on_cluster:
            resources["nodes"] = nodes
        if self.on_cluster and settings.device == "cuda":
            # Without the 0, the executor would ask for `tasks` tasks for every GPU.
            resources |= {"gres": f"gpu:{ranks // nodes}", "tasks_per_gpu": 0}
        if nodes > 1:
            # `mpi` stops the executor from wrapping the job in srun; the launcher calls it itself.
            resources |= {"mpi": "srun", "tasks": nodes}
        return resources

    def refuse_unusable_gpus(self, runs: Iterable[Run], cpu_command: str) -> None:
        on_gpu = [run for run in runs if run.settings.device == "cuda"]
        if self.on_cluster or not on_gpu:
            return
        problem = cuda_check.problem_in_own_process() if visible_gpus() else "none is visible here."
        if problem:
            raise StudyError(
                f"{on_gpu[0].experiment} is to train on a GPU, and {problem} "
                f"To run on the CPU: {cpu_command}"
            )
