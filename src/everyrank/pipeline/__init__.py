"""What the Snakemake rules need to know, so that they hold no logic themselves."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from everyrank.checks.evidence import Evidence
from everyrank.errors import EveryrankError, StudyError, reported
from everyrank.pipeline.locks import clear_stale_locks
from everyrank.pipeline.placement import Placement, cluster_resources
from everyrank.pipeline.stamps import withdraw_stale_stamps
from everyrank.progress import say
from everyrank.sources.listing import is_read_in_place
from everyrank.storage import digest_of, write_text
from everyrank.study.catalogue import Download
from everyrank.study.digests import Digests, code_digest
from everyrank.study.loading import load_study
from everyrank.study.schema import Run
from everyrank.study.tasks import Piano

TABLES = (
    "datasets",
    "rejected",
    "audit",
    "runs",
    "steps",
    "evaluations",
    "ranks",
    "parameters",
    "checks",
    "summary",
)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except EveryrankError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.stderr.flush()
        os._exit(1)  # Snakemake would print a traceback for any exception, even SystemExit.


class Pipeline:
    def __init__(self, workflow: Any, default_study: str, default_gpu_study: str) -> None:
        self._workflow, given = workflow, workflow.config_settings
        resources = workflow.resource_settings
        on_gpu = "device=cuda" in getattr(resources.default_resources, "args", ())
        default = Path(workflow.basedir, default_gpu_study if on_gpu else default_study)
        overrides = ({"device": "cuda"} if on_gpu else {}) | dict(given.config or {})
        with _refusing():
            # Snakemake has read the files too, but keeps no line numbers and allows duplicate keys.
            files = map(os.path.relpath, given.configfiles or [default])
            self.study = study = load_study(*files, overrides=overrides)
            self.layout, self.digests = study.layout, Digests(study)
            if re.search("[{}]", str(self.layout.root)):
                raise StudyError(
                    f"results: {self.layout.root}: Snakemake needs a path without braces"
                )
            self._run_digests = {run.label: self.digests.run(run) for run in study.runs}
            for name in study.datasets:
                self.digests.dataset(name)
            if workflow.is_main_process:
                clear_stale_locks()
                withdraw_stale_stamps(study, self.digests)
                self.digests.save()
        self.data_resources = cluster_resources(study.resources)
        self._report_before = self._report_time()

    @property
    def placement(self) -> Placement:
        """Valid once jobs are being made: while it reads the rules, Snakemake has no executor."""
        workflow = self._workflow
        on_cluster = workflow.non_local_exec or workflow.remote_exec
        return Placement(workflow.resource_settings.cores, on_cluster)

    def stamp(self, *job: str) -> str:
        return str(self.layout.stamp(*job))

    def log(self, *job: str) -> str:
        return str(self.layout.log(*job))

    def is_downloaded(self, dataset: str) -> bool:
        return isinstance(self.study.datasets[dataset].origin, Download)

    def is_sharded(self, dataset: str) -> bool:
        return not is_read_in_place(self.study.datasets[dataset])

    def run(self, wildcards: Any) -> Run:
        return self.study.run(wildcards.experiment, wildcards.run)

    def run_digest(self, wildcards: Any) -> str:
        return self._run_digests[self.run(wildcards).label]

    def music_digest(self, wildcards: Any) -> str:
        return self.digests.music(self.run(wildcards))

    def threads(self, wildcards: Any) -> int:
        return self.placement.threads(self.run(wildcards).settings)

    def train_resources(self, experiment: str) -> dict[str, Callable[[Any], Any]]:
        def lookup(name: str) -> Callable[[Any], Any]:
            def value(wildcards: Any) -> Any:
                return self.placement.resources(self.run(wildcards).settings).get(name)

            return value

        # Names are needed now, so take a cluster's; off a cluster the extra ones come out as None.
        cluster = Placement(None, on_cluster=True)
        runs = self.study.experiments[experiment].values()
        return {name: lookup(name) for run in runs for name in cluster.resources(run.settings)}

    def made_from(self, wildcards: Any) -> list[str]:
        """Return the stamps of a run's shards, and of the run that it starts from."""
        run = self.run(wildcards)
        earlier = self.study.starting_run(run)
        stamps = [self.stamp("train", earlier.experiment, earlier.name)] if earlier else []
        return [self.stamp("shard", run.settings.dataset), *stamps]

    def audit_of(self, wildcards: Any) -> str:
        return self.stamp("audit", self.run(wildcards).settings.dataset)

    def makes_music(self, run: Run) -> bool:
        return isinstance(run.settings, Piano) and run.settings.model.generate.samples > 0

    def experiment_stamps(self, experiment: str) -> list[str]:
        runs = self.study.experiments[experiment].values()
        stamps = [self.stamp("train", experiment, run.name) for run in runs]
        stamps += [self.stamp("generate", experiment, r.name) for r in runs if self.makes_music(r)]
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

    def report_digest(self) -> str:
        return digest_of([self._run_digests, code_digest("report", "checks/evidence")])

    def start(self) -> None:
        """Before the first job, and not in a dry run."""
        jobs = [job for job in self._workflow.dag.needrun_jobs() if job.name.startswith("train_")]
        on_cpu = ["snakemake", "--cores", str(self.placement.cores), "--config", "device=cpu"]
        command = shlex.join([*on_cpu, "--configfile", *map(str, self.study.files)])
        with _refusing():
            self.placement.refuse_missing_gpus((self.run(job.wildcards) for job in jobs), command)
        # Jobs read this copy, so editing the study while it runs cannot reach them.
        document = json.dumps(self.study.document, indent=1, ensure_ascii=False, default=str)
        write_text(self.layout.snapshot, document + "\n")

    def _report_time(self) -> int | None:
        report = self.layout.report
        return report.stat().st_mtime_ns if report.exists() else None

    def conclude(self) -> None:
        """Build the report if its rule did not, as after a crash or for one target, and sum up."""
        with reported():
            evidence = Evidence.gather(self.study)
            if self._report_time() in (None, self._report_before):
                from everyrank.report.page import write_report

                write_report(evidence)
            say(f"\n{evidence.closing_lines()}")
