"""`everyrank run`: one run in this process, for trying a change or for a debugger."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from everyrank.cli.inference import key_and_value
from everyrank.study.jobs import shard_if_needed
from everyrank.study.loading import load_study
from everyrank.study.run_folder import RunFolder, has_diverged
from everyrank.study.schema import Run, Study
from everyrank.study.sweeps import BLOCKS, with_values
from everyrank.utils.errors import EveryrankError
from everyrank.utils.progress import echo
from everyrank.workflow.launch import rank
from everyrank.workflow.plan import store_study

_WHILE_DEBUGGING_S = 7 * 24 * 3600


def _chosen(study: Study, experiment: str, name: str | None) -> Run:
    return study.run(experiment, name) if name else study.runs_of(experiment)[0]


def _with_changes(study: Study, run: Run, changes: dict[str, Any]) -> Run:
    """Return the run with other settings, in a folder where it replaces no result of the study."""
    given = dict(study.document["experiments"][run.experiment])
    variant = dict((given.pop("variants", None) or {}).get(run.variant) or {})
    for block in (given, variant):
        block.pop("sweep", None)
    values = with_values(with_values(given, variant), run.swept)
    if "steps" in changes or "epochs" in changes:
        values |= {"steps": None, "epochs": None}
    values = with_values(values, changes) | dict.fromkeys(BLOCKS)
    if isinstance(values["dataset"], dict) and isinstance(given.get("dataset"), dict):
        # The overrides are laid over the file, where a dataset that they leave out has a share.
        values["dataset"] = dict.fromkeys(given["dataset"], 0) | values["dataset"]
    changed = load_study(*study.files, overrides={"experiments": {run.experiment: values}})
    folder = study.layout.root / "trials" / run.experiment / run.name
    return replace(changed.runs_of(run.experiment)[0], name=run.name, folder=folder)


def _train_here(study: Study, run: Run, is_a_trial: bool) -> None:
    from everyrank.train.job import Job, train

    folder = RunFolder(run.folder)
    # A finished trial is trained again, as for a debugger. An interrupted one resumes.
    job = Job.from_study(
        study, run, force=is_a_trial and bool(folder.result()) and not folder.rerun()
    )
    patient = run.settings.model_copy(update={"stall_timeout": _WHILE_DEBUGGING_S})
    result = train(replace(job, run=replace(run, settings=patient)))
    if not has_diverged(result):
        echo(f"{run.folder}: train_loss {result['metrics']['train_loss']:.4f}")


def _run(given: Namespace) -> int:
    rank.fix_hash_seed()
    rank.allow_open_files()
    study = load_study(given.study)
    run, changes = _chosen(study, given.experiment, given.run), dict(given.set)
    changes |= {"steps": given.steps} if given.steps else {}
    settings = run.settings
    has_one_hash = settings.strategy_spec.is_exact and "world_size" not in run.swept
    if settings.tensor_parallel > 1 or not (has_one_hash or settings.world_size == 1):
        echo(f"{run.label}: is meant for several ranks, so this is a trial on one")
        changes |= {"tensor_parallel": 1, "world_size": 1}
    run = _with_changes(study, run, changes) if changes else run
    if run.settings.portable:
        rank.restart_pinned()
    shard_if_needed(study, run)
    if not changes:
        store_study(study, study.layout.snapshot)
    try:
        _train_here(study, run, bool(changes))
    except EveryrankError:
        raise
    except Exception as error:
        if isinstance(error, OSError) or given.traceback:
            raise
        sys.stdout.flush()
        sys.stderr.write(rank.user_traceback(error))
        return 1
    return 0


def add_command(commands: Any) -> None:
    parser = commands.add_parser("run", help="shard if need be, and train one run in this process")
    parser.add_argument("study", type=Path, metavar="STUDY")
    parser.add_argument("experiment", metavar="EXPERIMENT")
    parser.add_argument("run", nargs="?", metavar="RUN", help="of a sweep; by default the first")
    parser.add_argument("--steps", type=int, metavar="N", help="train for this many steps")
    parser.add_argument(
        "--set",
        type=key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting, as in optimizer.lr=0.01",
    )
    parser.add_argument("--traceback", action="store_true", help="show the libraries' frames too")
    parser.set_defaults(action=_run)
