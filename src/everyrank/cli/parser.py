"""The `everyrank` command."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from everyrank.cli import inference, jobs, join, preview, run
from everyrank.cli.init import init
from everyrank.cli.reproduce import arguments as reproduce_arguments
from everyrank.study import reference
from everyrank.study.keeping import keep
from everyrank.study.layout import Layout
from everyrank.study.loading import load_study
from everyrank.study.mixture_plans import mixture_plans
from everyrank.study.state import StudyState
from everyrank.tasks.registry import TASKS, task_named
from everyrank.utils.errors import reported
from everyrank.utils.findings.reference import markdown as findings_page
from everyrank.utils.installation import version
from everyrank.utils.progress import echo
from everyrank.utils.user_code import load_reference


def _check(arguments: argparse.Namespace) -> None:
    study = load_study(*arguments.study)
    echo(f"The study can run: {len(study.datasets)} datasets, {len(study.runs)} runs.")
    for plan in mixture_plans(StudyState(study), study.runs):
        echo(plan)


def _init(arguments: argparse.Namespace) -> None:
    init(arguments.folder)


def _schema(arguments: argparse.Namespace) -> None:
    write = reference.markdown if arguments.markdown else reference.json_schema
    print(findings_page() if arguments.findings else write(), end="")


def _keep(arguments: argparse.Namespace) -> None:
    study = load_study(*arguments.study, overrides=arguments.overrides)
    runs = [run for name in arguments.only or study.experiments for run in study.runs_of(name)]
    keep(StudyState(study), runs)


def _clean(arguments: argparse.Namespace) -> None:
    from everyrank.study.cleaning import clean

    clean(Layout(arguments.results.expanduser()), arguments.yes)


def _status(arguments: argparse.Namespace) -> None:
    from everyrank.cli.status import show_status

    show_status(arguments.results.expanduser())


def _doctor(arguments: argparse.Namespace) -> int:
    from everyrank.cli.doctor.examination import examine

    return 0 if examine(arguments.device) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="everyrank")
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    new = commands.add_parser("init", help="make a new study folder")
    new.add_argument("folder", type=Path, metavar="DIR")
    new.set_defaults(action=_init)

    schema = commands.add_parser("schema", help="print the study file's JSON Schema")
    schema.add_argument("--markdown", action="store_true", help="print a table of keys instead")
    schema.add_argument("--findings", action="store_true", help="print the findings' codes instead")
    schema.set_defaults(action=_schema)

    check = commands.add_parser("check", help="validate a study without running it")
    check.add_argument("study", nargs="+", type=Path, metavar="STUDY")
    check.set_defaults(action=_check)

    status = commands.add_parser("status", help="show each run's state, step and time left")
    status.add_argument(
        "results",
        nargs="?",
        type=Path,
        default=Path("results"),
        metavar="RESULTS",
        help="a results folder or a study file; default: results",
    )
    status.set_defaults(action=_status)

    doctor = commands.add_parser("doctor", help="test this machine, in about two minutes")
    doctor.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    doctor.set_defaults(action=_doctor)

    kept = commands.add_parser("keep", help="mark stored runs as up to date after a change")
    kept.add_argument("study", nargs="+", type=Path, metavar="STUDY")
    kept.add_argument("--only", nargs="+", metavar="EXPERIMENT", help="default: all")
    kept.add_argument("--overrides", type=json.loads, metavar="JSON", help="as given to Snakemake")
    kept.set_defaults(action=_keep)

    cleaned = commands.add_parser("clean", help="list superseded runs and shards, or delete them")
    cleaned.add_argument(
        "results", nargs="?", type=Path, default=Path("results"), metavar="RESULTS"
    )
    cleaned.add_argument("--yes", action="store_true", help="delete them")
    cleaned.set_defaults(action=_clean)

    reproduce_arguments.add_commands(commands)

    for task in map(task_named, TASKS):
        if task.commands:
            load_reference(task.commands)(commands)
    run.add_command(commands)
    join.add_command(commands)
    preview.add_command(commands)
    inference.add_commands(commands)
    jobs.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    with reported(getattr(arguments, "error_status", 1)):
        return arguments.action(arguments) or 0
