"""The threads and resources of each rule."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from everyrank.study.schema import Run
from everyrank.study.state import StudyState
from everyrank.utils.progress import echo
from everyrank.workflow.launch.slurm import largest_node_mb
from everyrank.workflow.model_size import footprint_of
from everyrank.workflow.placement import Placement

_PROCESS_MB = 800
_MOST_SHARDING_CORES = 8


def _alone(run: Run) -> Run:
    one = dict.fromkeys(("world_size", "nodes", "tensor_parallel"), 1)
    return replace(run, settings=run.settings.model_copy(update=one))


class Requests:
    def __init__(self, state: StudyState, placement: Placement, snapshot: Path) -> None:
        self._state, self._study = state, state.study
        self._placement, self._snapshot = placement, snapshot
        # A cluster would refuse more CPUs than its nodes have, so there `--set-threads` asks.
        self.shard_threads = 1 if placement.on_cluster else _MOST_SHARDING_CORES
        self.tokenize_threads = 1 if placement.on_cluster else placement.cores or 1

    def _run(self, wildcards: Any) -> Run:
        return self._study.run(wildcards.experiment, wildcards.run)

    def train_threads(self, wildcards: Any) -> int:
        return self._placement.threads(self._run(wildcards))

    def threads_of_one_rank(self, wildcards: Any) -> int:
        return self._run(wildcards).settings.threads

    def _of_training(self, run: Run) -> dict[str, str | int]:
        placement = self._placement
        is_estimated = placement.on_cluster and run.settings.resources.memory_mb is None
        size = footprint_of(self._state, run, self._snapshot) if is_estimated else None
        return placement.resources(run, size)

    def _for_rule(self, experiment: str, of_run: Callable[[Run], dict]) -> dict[str, Any]:
        """Snakemake plans faster with values than with functions, so only those that vary are."""
        runs = self._study.runs_of(experiment)
        each = [of_run(run) for run in runs]
        resources = {name: value for found in each for name, value in found.items()}
        for name, value in resources.items():
            # A model's size is known once its data is sharded, when Snakemake asks again.
            may_grow = name == "mem_mb" and self._placement.on_cluster
            if may_grow or any(found.get(name) != value for found in each):
                resources[name] = self._asking(of_run, name)
        return resources

    def _asking(self, of_run: Callable[[Run], dict], name: str) -> Callable[[Any], Any]:
        return lambda wildcards: of_run(self._run(wildcards)).get(name)

    def train(self, experiment: str) -> dict[str, Any]:
        return self._for_rule(experiment, self._of_training)

    def one_rank(self, experiment: str) -> dict[str, Any]:
        return self._for_rule(experiment, lambda run: self._placement.resources(_alone(run)))

    @property
    def data(self) -> dict[str, Any]:
        """For every other job. An audit has a process for each rank and each worker."""
        audits = [dataset.audit for dataset in self._study.datasets.values()]
        memory = _PROCESS_MB * max(audit.world_size * (1 + audit.workers) for audit in audits)
        return self._placement.requests(self._study.resources, memory)

    def name_those_too_large(self, runs: list[Run]) -> None:
        if runs and self._placement.on_cluster and (most := largest_node_mb()):
            asked = {run.experiment: int(self._of_training(run)["mem_mb"]) for run in runs}
            for experiment in (name for name in asked if asked[name] > most):
                echo(
                    f"train_{experiment} asks for {asked[experiment]:,} MB, and the largest node "
                    f"has {most:,}. Set resources.memory_mb to less, in the experiment or at the "
                    "top of the study."
                )
