"""What the Snakemake rules need to know, so that they hold no logic themselves."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from everyrank.checks.evidence import Evidence
from everyrank.errors import EveryrankError, StudyError, reported
from everyrank.launch.stale_locks import clear_stale_locks
from everyrank.progress import say
from everyrank.shards.manifest import DATASET, MANIFEST, Manifest, differences
from everyrank.sources.listing import existing_shards, is_read_in_place
from everyrank.storage import digest_of, read_record, write_text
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


class Pipeline:
    def __init__(self, workflow: Any, default_study: str) -> None:
        given = workflow.config_settings
        self._workflow = workflow
        try:
            # Snakemake has read the files too, but keeps no line numbers and allows duplicate keys.
            files = map(
                os.path.relpath, given.configfiles or [Path(workflow.basedir, default_study)]
            )
            self.study = study = load_study(*files, overrides=dict(given.config or {}))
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
                self._withdraw_stale_stamps()
                self.digests.save()
        except EveryrankError as error:
            sys.stderr.write(f"error: {error}\n")
            sys.stderr.flush()
            os._exit(1)  # Snakemake would print a traceback for any exception, even SystemExit.
        self._report_before = self._report_time()

    def _withdraw_stale_stamps(self) -> None:
        """A rule declares only a stamp, so Snakemake cannot see that its real output is gone."""
        layout = self.layout
        made = {("train", r.experiment, r.name): r.folder / "result.json" for r in self.study.runs}
        made |= {("generate", r.experiment, r.name): r.folder / "samples" for r in self.study.runs}
        stale: list[tuple[str, ...]] = [job for job, path in made.items() if not path.exists()]
        for name in self.study.datasets:
            if not (layout.data(name) / DATASET).exists():
                stale.append(("shard", name))
            if not layout.audit(name).exists() or self._shards_have_changed(name):
                stale.append(("audit", name))
        for job in stale:
            layout.stamp(*job).unlink(missing_ok=True)

    def _shards_have_changed(self, dataset: str) -> bool:
        folder, stamp = self.layout.data(dataset), self.layout.stamp("audit", dataset)
        if not (stamp.exists() and (folder / DATASET).exists()):
            return False
        for split in read_record(folder / DATASET, "dataset")["splits"]:
            if not (folder / split / MANIFEST).exists():
                return True
            shards = Manifest.read(folder / split).shards
            audited = {shard.name: shard.sha256 for shard in shards}
            found = {}
            for name, path in existing_shards(folder / split).items():
                touched = path.stat().st_ctime > stamp.stat().st_mtime
                sha256 = self.digests.checksum(path) if touched else audited.get(name, "")
                found[name] = (path.stat().st_size, sha256)
            if differences(shards, found):
                return True
        return False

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

    def ranks(self, wildcards: Any) -> int:
        settings = self.run(wildcards).settings
        if settings.world_size != "auto":
            return settings.world_size
        cores = self._workflow.resource_settings.cores or os.cpu_count() or 1
        copies = cores // (settings.tensor_parallel * settings.threads)
        return max(1, min(copies, settings.micro_batches)) * settings.tensor_parallel

    def threads(self, wildcards: Any) -> int:
        return self.ranks(wildcards) * self.run(wildcards).settings.threads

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

    def write_snapshot(self) -> None:
        """Jobs read this copy, so editing the study while it runs cannot reach them."""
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
