"""Loads the study that Snakemake was started with, and answers the questions of its rules."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from everyrank.errors import StudyError
from everyrank.installation import SCRIPTS
from everyrank.pipeline.invocation import Invocation, refusing
from everyrank.pipeline.placement import Placement, cluster_resources
from everyrank.pipeline.snakemake_internals import Snakemake
from everyrank.report.table_names import TABLES
from everyrank.sources.origins import Download
from everyrank.storage import digest_of
from everyrank.study.loading import load_study
from everyrank.study.schema import Run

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
            self.study = study = load_study(*files, overrides=overrides)
            if re.search("[{}]", str(study.layout.root)):
                raise StudyError(
                    f"results: {study.layout.root}: Snakemake needs a path without braces"
                )
        self.layout = replace(study.layout, study_name=_name_of(files, overrides))
        self.data_resources = cluster_resources(study.resources)
        if snakemake.is_main_process:
            invocation = Invocation(snakemake, study, self.layout, overrides)
            snakemake.around_planning(invocation.before_planning, invocation.after_planning)

    @property
    def placement(self) -> Placement:
        return Placement(self._snakemake.cores, self._snakemake.on_cluster)

    def stamp(self, *job: str) -> str:
        return str(self.layout.stamp(*job))

    def log(self, *job: str) -> str:
        return str(self.layout.log(*job))

    def is_downloaded(self, dataset: str) -> bool:
        return isinstance(self.study.datasets[dataset].origin, Download)

    def is_sharded(self, dataset: str) -> bool:
        return not self.study.datasets[dataset].is_read_in_place

    def run(self, wildcards: Any) -> Run:
        return self.study.run(wildcards.experiment, wildcards.run)

    def threads(self, wildcards: Any) -> int:
        return self.placement.threads(self.run(wildcards))

    def train_resources(self, experiment: str) -> dict[str, Callable[[Any], Any]]:
        def lookup(name: str) -> Callable[[Any], Any]:
            def value(wildcards: Any) -> Any:
                return self.placement.resources(self.run(wildcards)).get(name)

            return value

        # Names are needed now, so take a cluster's; off a cluster the extra ones come out as None.
        cluster = Placement(None, on_cluster=True)
        runs = self.study.experiments[experiment].values()
        return {name: lookup(name) for run in runs for name in cluster.resources(run)}

    def made_from(self, wildcards: Any) -> list[str]:
        """Return the stamps of a run's shards, and of the run that it starts from."""
        run = self.run(wildcards)
        earlier = self.study.starting_run(run)
        stamps = [self.stamp("train", earlier.experiment, earlier.name)] if earlier else []
        return [self.stamp("shard", run.settings.dataset), *stamps]

    def audit_of(self, wildcards: Any) -> str:
        return self.stamp("audit", self.run(wildcards).settings.dataset)

    def follow_ups(self, experiment: str) -> list[str]:
        runs = self.study.experiments[experiment].values()
        return sorted({name for run in runs for name in run.settings.follow_ups()})

    def experiment_stamps(self, experiment: str) -> list[str]:
        runs = self.study.experiments[experiment].values()
        stamps = [
            self.stamp(job, experiment, run.name)
            for run in runs
            for job in ("train", *run.settings.follow_ups())
        ]
        return stamps + sorted({self.stamp("audit", run.settings.dataset) for run in runs})

    def all_stamps(self) -> list[str]:
        stamps = [
            self.stamp("shard", name) for name in self.study.datasets if self.is_sharded(name)
        ]
        stamps += [self.stamp("audit", name) for name in self.study.datasets]
        stamps += [s for name in self.study.experiments for s in self.experiment_stamps(name)]
        return list(dict.fromkeys(stamps))

    def tables(self) -> list[str]:
        return [str(self.layout.tables / f"{table}.csv") for table in TABLES]


def _name_of(files: list[str], overrides: dict[str, Any]) -> str:
    """Name a study by how it was asked for, which a cluster's job can work out again."""
    stem = re.sub(r"\W+", "_", Path(files[0]).stem) if files else "module"
    return f"{stem}-{digest_of([files, json.loads(json.dumps(overrides, default=str))])[:8]}"
