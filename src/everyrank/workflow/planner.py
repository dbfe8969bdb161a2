"""Loads the study that Snakemake was started with, and answers the questions of its rules."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from everyrank.data.sources.listing import source_files
from everyrank.data.sources.parts import parts_of
from everyrank.data.sources.settings import Download, Store
from everyrank.report.table_names import TABLES
from everyrank.study.digests import Digests
from everyrank.study.loading import load_started
from everyrank.study.schema import Run
from everyrank.study.tokenizing import TokenJob, job_names, token_jobs
from everyrank.tasks.settings import WEIGHTS
from everyrank.utils.errors import StudyError
from everyrank.utils.installation import SCRIPTS
from everyrank.utils.storage import digest_of
from everyrank.workflow.invocation import Invocation, refusing
from everyrank.workflow.model_size import footprint_of
from everyrank.workflow.placement import Placement
from everyrank.workflow.snakemake_internals import Snakemake

Requests = dict[str, str | int]
_PROCESS_MB = 800
_MOST_SHARDING_CORES = 8
_BYTES_OF_A_DATA_JOB = 2**30
_MOST_DATA_JOBS = 64
_ON_GPU = "EVERYRANK_GPU_PROFILE"


class Planner:
    scripts = SCRIPTS

    def __init__(
        self,
        workflow: Any,
        config: dict[str, Any],
        default_study: str = "config/quickstart.yaml",
        default_gpu_study: str = "config/study.yaml",
    ) -> None:
        self._snakemake = snakemake = Snakemake(workflow)
        on_gpu = snakemake.has_gpu_profile
        if snakemake.is_main_process:  # A cluster's job reads the rules again, without profiles.
            os.environ[_ON_GPU] = str(on_gpu)
        on_gpu |= os.environ.get(_ON_GPU) == "True"
        overrides = {"device": "cuda"} if on_gpu else {}
        if snakemake.is_a_module:
            files, overrides = [], dict(config) | overrides
        else:
            # Snakemake has read the files too, but keeps no line numbers and allows duplicate keys.
            default = snakemake.folder / (default_gpu_study if on_gpu else default_study)
            files = [os.path.relpath(path) for path in snakemake.config_files or [default]]
            overrides |= snakemake.config_overrides
        with refusing():
            self.study = study = load_started(*files, overrides=overrides)
            if re.search("[{}]", str(study.layout.root)):
                raise StudyError(
                    f"results: {study.layout.root}: Snakemake needs a path without braces"
                )
        self._token_jobs = token_jobs(study)
        self.layout = replace(study.layout, study_name=_name_of(files, overrides))
        if snakemake.is_main_process:
            invocation = Invocation(snakemake, study, self.layout, overrides)
            self._digests = invocation.digests
            snakemake.default_to("all")
            snakemake.around_planning(invocation.before_planning, invocation.after_planning)

    @cached_property
    def _digests(self) -> Digests:
        """In a cluster's job. The main process has those of its plan, to list a store once."""
        return Digests(self.study)

    @property
    def placement(self) -> Placement:
        snakemake = self._snakemake
        return Placement(snakemake.cores, snakemake.on_cluster, snakemake.default_resources)

    def stamp(self, *job: str) -> str:
        return str(self.layout.stamp(*job))

    def log(self, *job: str) -> str:
        return str(self.layout.log(*job))

    def is_downloaded(self, dataset: str) -> bool:
        return isinstance(self.study.datasets[dataset].origin, Download | Store)

    def is_sharded(self, dataset: str) -> bool:
        return not self.study.datasets[dataset].is_read_in_place

    def run(self, wildcards: Any) -> Run:
        return self.study.run(wildcards.experiment, wildcards.run)

    def threads(self, wildcards: Any) -> int:
        return self.placement.threads(self.run(wildcards))

    def tokenize_threads(self, _: Any) -> int:
        return 1 if self._snakemake.on_cluster else self._snakemake.cores or 1

    def shard_threads(self, _: Any) -> int:
        """A cluster would refuse more CPUs than its nodes have, so there `--set-threads` asks."""
        return 1 if self._snakemake.on_cluster else _MOST_SHARDING_CORES

    def data_jobs(self, dataset: str) -> int:
        """How many jobs share the work on a dataset. Ask in an input function, or a param's.

        While Snakemake reads the rules, it does not yet know whether it is on a cluster.
        """
        settings = self.study.datasets[dataset]
        if isinstance(settings.jobs, int):
            return settings.jobs
        origin = settings.origin
        if not (self._snakemake.on_cluster and isinstance(origin, Path | Store)):
            return 1
        if isinstance(origin, Store):
            size = self._digests.listings()[origin.address].size
        # Such a source has one size when the jobs are planned, and another when they run.
        elif self._snakemake.has_rule_for(origin):
            return 1
        else:
            size = _size_of(origin)
        return min(_MOST_DATA_JOBS, max(1, round(size / _BYTES_OF_A_DATA_JOB)))

    def is_read_in_parts(self, dataset: str) -> bool:
        return self.study.datasets[dataset].is_read_in_parts

    def parts_of(self, dataset: str) -> Callable[[Any], list[str]]:
        """Return, as a rule's input, the stamps of the jobs that share the reading, if any do."""

        def stamps(_: Any) -> list[str]:
            jobs = self.data_jobs(dataset) if self.is_read_in_parts(dataset) else 1
            return [self.stamp("parts", dataset, str(part)) for part in parts_of(jobs) if jobs > 1]

        return stamps

    @property
    def tokenized(self) -> list[str]:
        """The datasets that a rule tokenizes."""
        return list(dict.fromkeys(dataset for dataset, _ in self._token_jobs))

    def tokenize_rule(self, dataset: str) -> str:
        """An experiment of that name is older than the rule, and keeps it."""
        name = f"tokenize_{dataset}"
        return f"{name}.rule" if name in self.study.experiments else name

    def token_job(self, wildcards: Any) -> TokenJob:
        return self._token_jobs[wildcards.dataset, wildcards.tokenizer]

    def tokens_made_from(self, wildcards: Any) -> list[str]:
        job = self.token_job(wildcards)
        earlier = self.study.starting_run(job.runs[0])
        stamps = [self.stamp("train", earlier.experiment, earlier.name)] if earlier else []
        return [self.stamp("shard", job.dataset), *stamps]

    def token_parts(self, wildcards: Any) -> list[str]:
        jobs, names = self.data_jobs(wildcards.dataset), (wildcards.dataset, wildcards.tokenizer)
        return [self.stamp("token_parts", *names, str(part)) for part in parts_of(jobs) if jobs > 1]

    def tokens_of(self, wildcards: Any) -> list[str]:
        names = job_names(self.study, self.run(wildcards))
        return [self.stamp("tokenize", *key) for key in names.items()]

    def _resources(self, of_job: Callable[..., Requests], names: Iterable[str]) -> dict[str, Any]:
        """A rule needs the names now. The values depend on the executor, which comes later."""

        def value_of(name: str) -> Callable[[Any], Any]:
            return lambda wildcards: of_job(wildcards).get(name)

        return {name: value_of(name) for name in names}

    def _as_on_a_cluster(self) -> Placement:
        return replace(self.placement, on_cluster=True)

    def _requests(self, run: Run) -> Requests:
        placement = self.placement
        is_estimated = placement.on_cluster and run.settings.resources.memory_mb is None
        size = footprint_of(self.study, run, self.layout.snapshot) if is_estimated else None
        return placement.resources(run, size)

    def train_resources(self, experiment: str) -> dict[str, Any]:
        cluster = self._as_on_a_cluster()
        names = {name for run in self.study.runs_of(experiment) for name in cluster.resources(run)}
        return self._resources(lambda job: self._requests(self.run(job)), sorted(names))

    def threads_of_one_rank(self, wildcards: Any) -> int:
        return self.run(wildcards).settings.threads

    def resources_of_one_rank(self, experiment: str) -> dict[str, Any]:
        def alone(run: Run) -> Run:
            one = dict.fromkeys(("world_size", "nodes", "tensor_parallel"), 1)
            return replace(run, settings=run.settings.model_copy(update=one))

        cluster, runs = self._as_on_a_cluster(), self.study.runs_of(experiment)
        names = sorted({name for run in runs for name in cluster.resources(alone(run))})
        return self._resources(lambda job: self.placement.resources(alone(self.run(job))), names)

    @property
    def data_resources(self) -> dict[str, Any]:
        """For every job but training. An audit has a process for each rank and each worker."""
        audits = [dataset.audit for dataset in self.study.datasets.values()]
        memory = _PROCESS_MB * max(audit.world_size * (1 + audit.workers) for audit in audits)
        wanted = (self.study.resources, memory)
        names = self._as_on_a_cluster().requests(*wanted)
        return self._resources(lambda _: self.placement.requests(*wanted), names)

    def made_from(self, wildcards: Any) -> list[str]:
        """Return the stamps of a run's shards, and of the run that it starts from."""
        run = self.run(wildcards)
        earlier = self.study.starting_run(run)
        stamps = [self.stamp("train", earlier.experiment, earlier.name)] if earlier else []
        return [*(self.stamp("shard", name) for name in run.settings.dataset_names), *stamps]

    def audit_of(self, wildcards: Any) -> list[str]:
        return [self.stamp("audit", name) for name in self.run(wildcards).settings.dataset_names]

    def source_of(self, dataset: str) -> Callable[[Any], list[str]]:
        """Return, as a rule's input, the dataset's source if one of the user's rules makes it."""
        origin = self.study.datasets[dataset].origin

        def made_by_a_rule(_: Any) -> list[str]:
            is_made = isinstance(origin, Path) and self._snakemake.has_rule_for(origin)
            return [str(origin)] if is_made else []

        return made_by_a_rule

    def weights(self, experiment: str, run: str | None = None) -> str:
        """For a user's rule: a run's `model.safetensors`. `run` may be a wildcard."""
        with refusing():
            name = run or self.study.run(experiment).name
        return str(self.layout.links / "runs" / experiment / name / WEIGHTS)

    def shards(self, dataset: str) -> str:
        """For a user's rule: a dataset's audited folder, with `train/` and the other splits."""
        return str(self.layout.links / "data" / dataset)

    def table(self, name: str) -> str:
        """For a user's rule: one of the CSV files."""
        return str(self.layout.tables / f"{name}.csv")

    def follow_ups(self, experiment: str) -> list[str]:
        runs = self.study.experiments[experiment].values()
        return sorted({name for run in runs for name in run.settings.follow_ups()})

    def tests_further(self, experiment: str) -> bool:
        return any(run.settings.also_test_on for run in self.study.runs_of(experiment))

    def further_test_sets(self, wildcards: Any) -> list[str]:
        """The job reads their sources, which are in place once they have been sharded."""
        return [self.stamp("shard", name) for name in self.run(wildcards).settings.also_test_on]

    def experiment_stamps(self, experiment: str) -> list[str]:
        runs = self.study.experiments[experiment].values()
        stamps = [
            self.stamp(job, experiment, run.name)
            for run in runs
            for job in ("train", *run.settings.follow_ups())
        ]
        stamps += [
            self.stamp("also_test", experiment, run.name)
            for run in runs
            if run.settings.also_test_on
        ]
        datasets = {name for run in runs for name in run.settings.dataset_names}
        return stamps + [self.stamp("audit", name) for name in sorted(datasets)]

    def all_stamps(self) -> list[str]:
        stamps = [
            self.stamp("shard", name) for name in self.study.datasets if self.is_sharded(name)
        ]
        stamps += [self.stamp("audit", name) for name in self.study.datasets]
        stamps += [s for name in self.study.experiments for s in self.experiment_stamps(name)]
        return list(dict.fromkeys(stamps))

    def tables(self) -> list[str]:
        return [self.table(name) for name in TABLES]


@cache
def _size_of(source: Path) -> int:
    return sum(path.stat().st_size for path in source_files(source).values() if path.exists())


def _name_of(files: list[str], overrides: dict[str, Any]) -> str:
    """Name a study by how it was asked for, which a cluster's job can work out again."""
    stem = re.sub(r"\W+", "_", Path(files[0]).stem) if files else "module"
    return f"{stem}-{digest_of([files, json.loads(json.dumps(overrides, default=str))])[:8]}"
