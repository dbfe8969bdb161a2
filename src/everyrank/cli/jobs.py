"""The commands that each run one job of a study. Their work is in `scripts/`, as for the rules."""

import argparse
import ast
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from everyrank.utils.errors import reported
from everyrank.utils.installation import SCRIPTS
from everyrank.workflow.launch.rank import run_as_rank

Main = Callable[[argparse.Namespace], None]

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "study": {"help": "a study file"},
    "target": {
        "nargs": "?",
        "type": Path,
        "default": Path("results"),
        "metavar": "study",
        "help": "a study file, or a results folder for the study last started there",
    },
    "dataset": {"help": "a name under datasets:"},
    "experiment": {"help": "a name under experiments:"},
    "only": {"nargs": "?", "metavar": "experiment", "help": "only this one"},
    "run": {"nargs": "?", "help": "which run of a sweep"},
    "job": {"help": "its name, as in the rule <job>_<experiment>"},
    "--cores": {"type": int, "default": 1, "help": "processes to work with"},
    "--part": {"metavar": "2-of-4", "help": "do only this part, for a call without it to join"},
    "--dataset": {"metavar": "NAME", "help": "only this one of the run's datasets"},
    "--force": {"action": "store_true", "help": "start anew, whatever is stored"},
    "--rerun": {"metavar": "ID", "help": "as --force, but once for each ID, so a retry resumes"},
    "--key": {"help": "the key in the path of a rule's output; by default it is worked out"},
}
# Each script's command and arguments.
_JOBS = {
    "download": "download study dataset",
    "shard": "shard study dataset --cores --part --force --key",
    "tokenize_text": "tokenize study experiment run --dataset --cores --part",
    "audit": "audit study dataset --key",
    "train": "train study experiment run --force --rerun --key",
    "follow_up": "follow-up job study experiment run",
    "also_test": "also-test study experiment run --dataset",
    "publish": "publish study",
    "report": "report target",
    "verify": "verify study only",
}
_ON_RANKS = ("audit", "train", "also_test")


def _add_arguments(parser: argparse.ArgumentParser, script: str) -> None:
    for argument in _JOBS[script].split()[1:]:
        parser.add_argument(argument, **_ARGUMENTS[argument])


def _call(script: str, main: Main, given: argparse.Namespace) -> None:
    if script in _ON_RANKS:
        run_as_rank(lambda: main(given))
    main(given)


def main_of(script: str) -> Main:
    """Load a script only when it is to run, so that no command waits for another's libraries."""
    return runpy.run_path(str(SCRIPTS / f"{script}.py"))["main"]


def run_script(file: str, main: Main) -> None:
    script, parser = Path(file).stem, argparse.ArgumentParser()
    _add_arguments(parser, script)
    with reported():
        _call(script, main, parser.parse_args())


def _run_command(script: str, given: argparse.Namespace) -> None:
    _call(script, main_of(script), given)


def add_commands(commands: Any) -> None:
    for script, words in _JOBS.items():
        summary = str(ast.get_docstring(ast.parse((SCRIPTS / f"{script}.py").read_bytes())))
        parser = commands.add_parser(words.split()[0], help=summary[0].lower() + summary[1:-1])
        parser.set_defaults(action=partial(_run_command, script))
        _add_arguments(parser, script)
