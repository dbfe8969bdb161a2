"""What the pipeline says and prepares before its first job, and how it sums up after the last."""

import os
import shlex
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from everyrank.study import store
from everyrank.study.keeping import keep_command, outdated_work
from everyrank.study.loading import OWN_RULES
from everyrank.study.mixture_plans import mixture_plans
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState
from everyrank.utils.errors import bullets
from everyrank.utils.progress import echo
from everyrank.workflow.command_line import CommandLine
from everyrank.workflow.launch.forking import offer_fork_servers
from everyrank.workflow.placement import Placement
from everyrank.workflow.plan import Plan, layout_of, store_plan

_MOST_NAMED = 5
_RUNS_WORTH_A_FORK_SERVER = 4


def targets_of(command: CommandLine, study: Study) -> list[str]:
    """Return the words of the command line that name the study's rules or files."""
    rules = ("", "also_test_", *{f"{job}_" for r in study.runs for job in r.settings.follow_ups()})
    named = {f"{rule}{experiment}" for rule in rules for experiment in study.experiments}
    results = study.layout.root.absolute()
    return [
        word
        for word in command.words
        if word in named or OWN_RULES.fullmatch(word) or results in Path(word).absolute().parents
    ]


def default_to_all(command: CommandLine, study: Study) -> None:
    """Snakemake ignores an included file's default target, even if the Snakefile has no rule."""
    if command.snakefile and not command.has_rules and not targets_of(command, study):
        os.chdir(command.started_in)
        os.execv(sys.executable, [sys.executable, "-m", "snakemake", "all", *sys.argv[1:]])


def announce(state: StudyState, plan: Plan, runs: list[Run]) -> None:
    """Say why stored runs are trained again, and how the mixtures will be drawn."""
    by_changes: dict[tuple[str, ...], list[Run]] = defaultdict(list)
    keepable = set[str]()
    for run in runs:
        if run.folder.exists() and (work := outdated_work(state, run)):
            by_changes[tuple(work.changes)].append(run)
            keepable |= {run.experiment} if work.can_be_kept else set()
    for changes, changed in list(by_changes.items())[:_MOST_NAMED]:
        more = f" and {len(changed) - _MOST_NAMED} more" if changed[_MOST_NAMED:] else ""
        named = ", ".join(run.label for run in changed[:_MOST_NAMED]) + more
        echo(f"{named} will be trained again, as these have changed:{bullets(changes)}")
    if experiments := sorted(keepable):
        copy = [layout_of(state.study, plan).snapshot]
        command = keep_command(
            plan.files or copy, plan.overrides if plan.files else {}, experiments
        )
        echo(
            "The finished weights stay in the store. To count them as up to date, and to resume "
            f"from the checkpoints, stop here and run:\n  {command}"
        )
    for line in mixture_plans(state, runs):
        echo(line)


def start(state: StudyState, plan: Plan, placement: Placement, runs: list[Run]) -> None:
    on_cpu = ["snakemake", "--cores", str(placement.cores), "--config", "device=cpu"]
    placement.refuse_unusable_gpus(runs, shlex.join([*on_cpu, "--configfile", *plan.files]))
    store.lock(state.study.layout)
    for folder in (RunFolder(run.folder) for run in state.study.runs):
        if folder.rerun() == "requested":  # By a job that never came to start over.
            folder.set_rerun(None)
    store_plan(state, plan)
    state.digests.save()
    if len(runs) >= _RUNS_WORTH_A_FORK_SERVER and not plan.on_cluster:
        offer_fork_servers()


def conclude(state: StudyState, undone: list[str], has_report: bool) -> None:
    """Build the report if its rule did not, as after a crash or for one target, and sum up."""
    from everyrank.report.closing import closing_lines
    from everyrank.report.study_results import StudyResults

    store.publish(state)
    results = replace(StudyResults.gather(state.study, state), failed_jobs=undone)
    if undone or not has_report:
        from everyrank.report.page import write_report

        write_report(results)
    if undone:  # So that the next report no longer says so.
        state.study.layout.current.unlink()
    echo(f"\n{closing_lines(results)}")
