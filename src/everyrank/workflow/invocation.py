"""One start of Snakemake: what it has to run, what it says beforehand, and how it sums up."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from everyrank.data.sources.stores import pin_listings
from everyrank.report.closing import closing_lines
from everyrank.report.study_results import StudyResults
from everyrank.study.keeping import keep_command, outdated_work
from everyrank.study.layout import STARTED_IN, Layout
from everyrank.study.loading import load_study
from everyrank.study.mixture_plans import mixture_plans
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState
from everyrank.utils.errors import bullets, reported
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, write_text
from everyrank.workflow import stamps
from everyrank.workflow.launch.forking import offer_fork_servers
from everyrank.workflow.launch.slurm import largest_node_mb
from everyrank.workflow.locks import clear_stale_locks
from everyrank.workflow.placement import Placement
from everyrank.workflow.snakemake_internals import Snakemake

_MOST_NAMED = 5
_RUNS_WORTH_A_FORK_SERVER = 4


@contextmanager
def refusing() -> Iterator[None]:
    # Snakemake would print a traceback for any exception, even SystemExit.
    with reported(leave=os._exit):
        yield


class Invocation:
    def __init__(
        self, snakemake: Snakemake, study: Study, layout: Layout, overrides: Record
    ) -> None:
        self._snakemake, self._study, self._layout = snakemake, study, layout
        self._overrides, self._state = overrides, StudyState(study)
        self.digests = self._state.digests
        self._forced: set[str] = set()
        self._started = self._planned = 0
        if os.environ.get("EVERYRANK_BRIEF"):
            snakemake.show_only(self._announce_job)

    def _announce_job(self, name: str) -> None:
        self._started += 1
        echo(f"[{self._started}/{self._planned}] {name.removesuffix(' default')}")

    def _stamp_of(self, run: Run) -> str:
        return str(self._layout.stamp("train", run.experiment, run.name))

    def _runs_to_train(self) -> list[Run]:
        undone = self._snakemake.jobs_to_run()
        return [run for run in self._study.runs if self._stamp_of(run) in undone]

    def before_planning(self) -> None:
        snakemake = self._snakemake
        self._forced = snakemake.forced_outputs()
        with refusing():
            self._refuse_missing_sources()
            self._state.digests.listings()  # A store that cannot be listed stops a dry run too.
            found = list(stamps.stamps_of(self._state))
            outdated = stamps.outdated_conclusions(StudyResults.gather(self._study, self._state))
        outdated += [stamp.path for stamp in found if stamp.record is None]
        snakemake.force_outputs(map(str, outdated))
        # A job's inputs follow the number of data jobs, which changes no result.
        snakemake.overlook_changed_inputs(str(stamp.path) for stamp in found if stamp.record)
        if not snakemake.is_a_module:
            snakemake.rerun_incomplete_jobs()  # A job that had finished will say so, and end.
        if snakemake.runs_jobs:
            with refusing():
                clear_stale_locks()
                for stamp in found:
                    stamps.restore(stamp)
                self._state.digests.save()
            snakemake.around_jobs(self._start, self._conclude)

    def _refuse_missing_sources(self) -> None:
        """Only now that all rules are read is it known which sources they make."""
        origins = [dataset.origin for dataset in self._study.datasets.values()]
        if not all(origin.exists() for origin in origins if isinstance(origin, Path)):
            has_rule = self._snakemake.has_rule_for
            load_study(*self._study.files, overrides=self._overrides, will_be_made=has_rule)

    def after_planning(self) -> None:
        self._forced |= self._snakemake.outputs_of_forced_rules()
        self._planned = self._snakemake.count_jobs_to_run()
        if self._snakemake.runs_jobs or self._snakemake.is_dry_run:
            with refusing():
                self._say_what_has_changed()
                for plan in mixture_plans(self._state, self._runs_to_train()):
                    echo(plan)

    def _say_what_has_changed(self) -> None:
        by_changes: dict[tuple[str, ...], list[Run]] = defaultdict(list)
        keepable = set[str]()
        for run in self._runs_to_train():
            if self._stamp_of(run) not in self._forced and (
                work := outdated_work(self._state, run)
            ):
                by_changes[tuple(work.changes)].append(run)
                keepable |= {run.experiment} if work.can_be_kept else set()
        for changes, runs in list(by_changes.items())[:_MOST_NAMED]:
            more = f" and {len(runs) - _MOST_NAMED} more" if runs[_MOST_NAMED:] else ""
            named = ", ".join(run.label for run in runs[:_MOST_NAMED]) + more
            echo(f"{named} will be trained again, as these have changed:{bullets(changes)}")
        if experiments := sorted(keepable):
            files, overrides = self._study.files, self._overrides
            if not files:
                files, overrides = (self._layout.snapshot,), {}
            echo(
                "To keep the finished results, and resume from the checkpoints, stop here and "
                f"run:\n  {keep_command(files, overrides, experiments)}"
            )

    @refusing()
    def _start(self) -> None:
        """Before the first job, once Snakemake holds its locks."""
        snakemake, runs = self._snakemake, self._runs_to_train()
        on_cpu = ["snakemake", "--cores", str(snakemake.cores), "--config", "device=cpu"]
        command = shlex.join([*on_cpu, "--configfile", *map(str, self._study.files)])
        Placement(snakemake.cores, snakemake.on_cluster).refuse_unusable_gpus(runs, command)
        for run in runs:
            folder = RunFolder(run.folder)
            if self._stamp_of(run) in self._forced and run.folder.exists():
                folder.set_rerun("requested")
            elif folder.rerun() == "requested":  # By an invocation that never came to it.
                folder.set_rerun(None)
        # Jobs read their study's own copy, so neither an edit nor another study can reach them.
        document = json.dumps(self._study.document, indent=1, ensure_ascii=False, default=str)
        for path in (self._layout.snapshot, self._study.layout.snapshot):
            write_text(path, document + "\n")
        write_text(self._layout.snapshot.with_name(STARTED_IN), str(Path.cwd()))
        pin_listings(self._state.digests.listings(), self._layout.snapshot.with_name("listings"))
        if len(runs) >= _RUNS_WORTH_A_FORK_SERVER and not snakemake.on_cluster:
            offer_fork_servers()

    def _conclude(self) -> None:
        """Build the report if its rule did not, as after a crash or for one target, and sum up."""
        with reported():
            state = StudyState(self._study)
            undone = sorted(set(self._snakemake.jobs_to_run().values()))
            results = replace(StudyResults.gather(self._study, state), failed_jobs=undone)
            state.digests.save()
            if undone or self._layout.report in stamps.outdated_conclusions(results):
                from everyrank.report.page import write_report

                write_report(results)
            echo(f"\n{closing_lines(results)}")
            if undone and self._snakemake.on_cluster and (most := largest_node_mb()):
                self._name_jobs_over(most)

    def _name_jobs_over(self, most_mb: int) -> None:
        for job, asked in self._snakemake.memory_of_jobs_to_run().items():
            if asked > most_mb:
                echo(
                    f"{job} asks for {asked:,} MB, and the largest node has {most_mb:,}. Set "
                    "resources.memory_mb to less, in the experiment or at the top of the study."
                )
