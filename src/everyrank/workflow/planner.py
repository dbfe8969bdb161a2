"""Gives the rules their paths, and says which of the outputs that exist no longer hold."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from snakemake.exceptions import WorkflowError

from everyrank.data.shards.manifest import DATASET
from everyrank.data.sources.parts import parts_of
from everyrank.data.sources.settings import Download, Store
from everyrank.data.tokens.files import TOKENS
from everyrank.report.table_names import TABLES
from everyrank.study import tokenizing
from everyrank.study.run_folder import ALSO_TESTED, RESULT
from everyrank.study.schema import Run
from everyrank.study.state import FOLLOW_UP, StudyState
from everyrank.tasks.settings import WEIGHTS
from everyrank.utils.errors import reported
from everyrank.utils.installation import SCRIPTS
from everyrank.utils.storage import digest_of
from everyrank.workflow import invocation
from everyrank.workflow.command_line import CommandLine
from everyrank.workflow.placement import Placement
from everyrank.workflow.plan import layout_of, make_plan, stored_plan, study_of
from everyrank.workflow.resources import Requests

InputFunction = Callable[[Any], list[str]]


@contextmanager
def refusing() -> Iterator[None]:
    # Snakemake would print a traceback for any exception, even SystemExit.
    with reported(leave=os._exit):
        yield


def _cores(workflow: Any) -> int | None:
    try:
        return workflow.cores
    except WorkflowError:  # A command that runs nothing, such as --dag, needs no --cores.
        return None


class Planner:
    """`pipeline` in the rules."""

    scripts = SCRIPTS

    @refusing()
    def __init__(self, workflow: Any, config: dict[str, Any], study: str, gpu_study: str) -> None:
        """The two studies are the defaults, and lie beside the Snakefile that was started."""
        folder, self._started = Path(workflow.basedir), time.time()
        self._command = command = CommandLine.read(folder)
        if command.is_one_job:
            self.study, self.plan = stored_plan()
            self._state = StudyState(self.study)
        else:
            default = folder / (gpu_study if command.on_gpu else study)
            self.study, overrides = study_of(command, config, default)
            invocation.default_to_all(command, self.study)
            self._state = StudyState(self.study)
            self.plan = make_plan(command, self._state, overrides)
        plan = self.plan
        self.layout = layout_of(self.study, plan)
        self.token_jobs = tokenizing.token_jobs(self.study)
        placement = Placement(_cores(workflow), plan.on_cluster, plan.default_resources)
        self.requests = Requests(self._state, placement, self.layout.snapshot)
        if not command.is_one_job:
            runs = [run for run in self._runs_asked_for() if not self._has_result(run)]
            invocation.announce(self._state, plan, runs)
            if command.runs_jobs:
                invocation.start(self._state, plan, placement, runs)

    def _runs_asked_for(self) -> list[Run]:
        targets = set(invocation.targets_of(self._command, self.study))
        is_all = not targets or targets & {"all", "report", "verify", "publish_results"}
        return [run for run in self.study.runs if is_all or run.experiment in targets]

    @refusing()
    def conclude(self, failed: bool) -> None:
        self._state = StudyState(self.study)
        runs = [run for run in self._runs_asked_for() if failed and not self._has_result(run)]
        undone = [f"audit_{name}" for name in self.study.datasets if not self._has_audit(name)]
        undone += sorted({f"train_{run.experiment}" for run in runs})
        report = self.layout.report
        has_report = report.exists() and report.stat().st_mtime >= self._started
        invocation.conclude(self._state, [*undone, "verify"] if failed else [], has_report)
        self.requests.name_those_too_large(runs)

    # For users' own rules.

    def weights(self, experiment: str, run: str | None = None) -> str:
        """A run's `model.safetensors`. `run` may be a wildcard."""
        with refusing():
            name = run or self.study.run(experiment).name
        return str(self.layout.links / "runs" / experiment / name / WEIGHTS)

    def shards(self, dataset: str) -> str:
        """A dataset's audited folder, with `train/` and the other splits."""
        return str(self.layout.links / "data" / dataset)

    def table(self, name: str) -> str:
        return str(self.layout.tables / f"{name}.csv")

    def stamp(self, job: str) -> str:
        return str(self.layout.stamp(job))

    # The outputs of the rules.

    def log(self, *job: str) -> str:
        return str(self.layout.log(*job))

    def tables(self) -> list[str]:
        return [self.table(name) for name in TABLES]

    def data_folder(self, dataset: str) -> Path:
        if self.study.datasets[dataset].is_read_in_place:
            return self.layout.data(dataset)
        return self.layout.stored_data(dataset, self.plan.data_keys[dataset])

    def downloaded(self, dataset: str) -> str:
        """The files themselves go to a cache that all results folders share."""
        return str(self.layout.stamp("download", dataset, self.plan.data_keys[dataset]))

    def part(self, dataset: str, *names: str) -> str:
        """The part itself is taken up by the job that joins them."""
        return str(self.layout.stamp("parts", self.plan.data_keys[dataset], *names))

    def manifest(self, dataset: str) -> str:
        return str(self.data_folder(dataset) / DATASET)

    def audit(self, dataset: str) -> str:
        return str(self.layout.stored_audit(dataset, self.plan.audit_keys[dataset]))

    def tokens(self, dataset: str, tokenizer: str) -> str:
        return str(self.data_folder(dataset) / TOKENS / f"{tokenizer}.json")

    def result(self, run: Run) -> str:
        key = self.plan.run_keys[run.label]
        return f"{self.layout.store}/runs/{run.label}/{key}/{RESULT}"

    def follow_ups(self, experiment: str) -> dict[str, str]:
        """Return the folder of each job that follows an experiment's runs."""
        runs = self.study.runs_of(experiment)
        return {name: job.folder for run in runs for name, job in run.settings.follow_ups().items()}

    def outputs_of(self, experiment: str) -> list[str]:
        outputs = []
        for run in (runs := self.study.runs_of(experiment)):
            settings = run.settings
            outputs.append(self.result(run))
            outputs += [
                f"{run.folder}/{j.folder}/{FOLLOW_UP}" for j in settings.follow_ups().values()
            ]
            outputs += [f"{run.folder}/{ALSO_TESTED}/{name}.json" for name in settings.also_test_on]
        datasets = {name for run in runs for name in run.settings.dataset_names}
        return outputs + [self.audit(name) for name in sorted(datasets)]

    def all_outputs(self) -> list[str]:
        outputs = [self.manifest(name) for name in self.study.datasets if self.is_sharded(name)]
        outputs += map(self.audit, self.study.datasets)
        outputs += (path for name in self.study.experiments for path in self.outputs_of(name))
        return list(dict.fromkeys(outputs))

    # Their inputs.

    def is_downloaded(self, dataset: str) -> bool:
        return isinstance(self.study.datasets[dataset].origin, Download | Store)

    def is_sharded(self, dataset: str) -> bool:
        return not self.study.datasets[dataset].is_read_in_place

    def run(self, wildcards: Any) -> Run:
        return self.study.run(wildcards.experiment, wildcards.run)

    def source(self, dataset: str) -> list[str]:
        """A source that is final counts through the key, so that touching it runs nothing."""
        if self.is_downloaded(dataset):
            return [self.downloaded(dataset)]
        origin = self.study.datasets[dataset].origin
        return [str(origin)] if isinstance(origin, Path) and not self.plan.sources_are_final else []

    def parts(self, dataset: str, *names: str) -> list[str]:
        """Of the jobs that share the work on a dataset, if several do."""
        jobs = self.plan.data_jobs[dataset]
        return [
            self.part(dataset, dataset, *names, str(part)) for part in parts_of(jobs) if jobs > 1
        ]

    def shards_of(self, wildcards: Any) -> list[str]:
        return [self.manifest(name) for name in self.run(wildcards).settings.dataset_names]

    def _is_done(self, run: Run) -> bool:
        """Such a run waits for no audit and no tokens, or making those anew would start its job."""
        with refusing():
            is_forced = self.forces(f"train_{run.experiment}", self.result(run))
            return not (self._command.is_one_job or is_forced) and self._has_result(run)

    def audits_of(self, wildcards: Any) -> list[str]:
        run = self.run(wildcards)
        return [] if self._is_done(run) else list(map(self.audit, run.settings.dataset_names))

    def tokens_of(self, wildcards: Any) -> list[str]:
        run = self.run(wildcards)
        names = {} if self._is_done(run) else tokenizing.job_names(self.study, run)
        return [self.tokens(*key) for key in names.items()]

    def earlier_runs(self, run: Run) -> list[str]:
        return list(map(self.result, self.study.earlier_runs(run)))

    def result_of_run(self, wildcards: Any) -> str:
        return self.result(self.run(wildcards))

    def token_job(self, wildcards: Any) -> tokenizing.TokenJob:
        return self.token_jobs[wildcards.dataset, wildcards.tokenizer]

    def run_with_the_tokenizer(self, wildcards: Any) -> list[str]:
        return self.earlier_runs(self.token_job(wildcards).runs[0])

    def forces(self, rule: str, output: str) -> bool:
        """In a module, a rule's name has a prefix."""
        own = {f"train_{name}" for name in self.study.experiments}
        return any(
            word in ("*", rule, output) or (word.endswith(f"_{rule}") and word not in own)
            for word in self.plan.forced
        )

    def train_flags(self, wildcards: Any) -> SimpleNamespace:
        is_forced = self.forces(f"train_{wildcards.experiment}", self.result_of_run(wildcards))
        run = self.run(wildcards)
        return SimpleNamespace(
            rerun=["--rerun", self.plan.request] if is_forced else [],
            elastic=["--elastic", str(run.folder)] if run.settings.elastic else [],
        )

    def shard_flags(self, dataset: str) -> SimpleNamespace:
        is_forced = self.forces(f"shard_{dataset}", self.manifest(dataset))
        return SimpleNamespace(key=self.plan.data_keys[dataset], force=["--force"] * is_forced)

    # An output may exist and yet be damaged. Its job then gets an input that is newer.

    def _unless(self, holds: Callable[[], object], output: str) -> list[str]:
        with refusing():
            if self._command.is_one_job or not os.path.lexists(output) or holds():
                return []
        return [_note_on(output)]

    def _has_result(self, run: Run) -> bool:
        path = self.result(run)
        return os.path.lexists(path) and bool(self._state.result_in(run, Path(path).parent))

    def _has_audit(self, dataset: str) -> bool:
        return bool(self._state.audit_in(dataset, Path(self.audit(dataset))))

    def if_shards_are_outdated(self, dataset: str) -> list[str]:
        folder = self.data_folder(dataset)
        return self._unless(lambda: self._state.dataset_in(dataset, folder), self.manifest(dataset))

    def if_shards_are_damaged(self, dataset: str) -> list[str]:
        return self._unless(lambda: self._has_audit(dataset), self.audit(dataset))

    def if_tokens_are_damaged(self, wildcards: Any) -> list[str]:
        job = self.token_job(wildcards)
        output = self.tokens(job.dataset, job.name)
        return self._unless(lambda: tokenizing.current_record(self._state, job), output)

    def if_weights_are_damaged(self, wildcards: Any) -> list[str]:
        run = self.run(wildcards)
        return self._unless(lambda: self._has_result(run), self.result(run))

    def if_follow_up_is_outdated(self, name: str) -> InputFunction:
        def inputs(wildcards: Any) -> list[str]:
            run = self.run(wildcards)
            output = run.folder / run.settings.follow_ups()[name].folder / FOLLOW_UP
            return self._unless(lambda: self._state.follow_up(run, name), str(output))

        return inputs

    def if_test_is_outdated(self, wildcards: Any) -> list[str]:
        run, name = self.run(wildcards), wildcards.dataset
        output = run.folder / ALSO_TESTED / f"{name}.json"
        return self._unless(lambda: self._state.further_test(run, name), str(output))

    @cached_property
    def _shows_all_of_the_study(self) -> bool:
        """Snakemake does not make a missing file again while those that follow from it exist."""
        is_stored = all(map(os.path.lexists, self.all_outputs()))
        return is_stored and self._state.noted_as_shown() == self._state.what_is_shown()

    def if_other_work_is_shown(self, _: Any) -> list[str]:
        return self._unless(lambda: self._shows_all_of_the_study, str(self.layout.current))

    def if_report_is_of_other_work(self, _: Any) -> list[str]:
        return self._unless(lambda: self._shows_all_of_the_study, str(self.layout.report))

    def if_other_weights_are_linked(self, wildcards: Any) -> list[str]:
        link = Path(self.weights(wildcards.experiment, wildcards.run))
        current = Path(self.result_of_run(wildcards)).with_name(WEIGHTS)
        return self._unless(lambda: link.resolve() == current.resolve(), str(link))

    def if_other_shards_are_linked(self, wildcards: Any) -> list[str]:
        link, current = Path(self.shards(wildcards.dataset)), self.data_folder(wildcards.dataset)
        return self._unless(lambda: link.resolve() == current.resolve(), str(link))


@cache
def _note_on(output: str) -> str:
    note = Path(".snakemake", "everyrank", f"outdated-{digest_of(output)[:12]}.txt")
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(f"{output} did not hold at {time.time()}\n")
    return str(note)
