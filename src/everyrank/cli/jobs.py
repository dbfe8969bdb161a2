"""The commands that each run one job of a study. The rules call them, and so may a user."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from everyrank.study.loading import load_started
from everyrank.study.schema import Study
from everyrank.utils.errors import StudyError
from everyrank.utils.progress import echo
from everyrank.workflow.launch.rank import restart_pinned, run_as_rank

Arguments = argparse.Namespace

# Each command imports its own job, so that none waits for the libraries of another.


def _download(arguments: Arguments) -> None:
    """fetch a dataset's files into the download cache"""
    from everyrank.data.sources.downloads import fetch

    fetch(load_started(arguments.study).dataset(arguments.dataset))


def _shard(arguments: Arguments) -> None:
    """write a dataset's shards and manifests"""
    from everyrank.data.sources.parts import Part
    from everyrank.study.jobs import shard_dataset

    part = Part.parse(arguments.part) if arguments.part else None
    shard_dataset(load_started(arguments.study), arguments.dataset, arguments.cores, part)


def _tokenize(arguments: Arguments) -> None:
    """tokenize the documents that a run trains on, for all runs with its tokenizer"""
    from everyrank.data.sources.parts import Part
    from everyrank.study.tokenizing import job_names, token_jobs
    from everyrank.train.tokenizing import tokenize

    study, name = load_started(arguments.study), arguments.experiment
    run = study.run(name, arguments.run) if arguments.run else study.runs_of(name)[0]
    keys = [key for key in job_names(study, run).items() if arguments.dataset in (None, key[0])]
    if not keys:
        raise StudyError(f"{run.label} has no text to tokenize. That is for task lm on kind: text.")
    part, jobs = Part.parse(arguments.part) if arguments.part else None, token_jobs(study)
    for key in keys:
        tokenize(study, jobs[key], arguments.cores, part)


def _audit(arguments: Arguments) -> None:
    """count every sample of a dataset, under torchrun or alone"""

    def work() -> None:
        study = load_started(arguments.study)
        from everyrank.study.jobs import audit

        audit(study, arguments.dataset)

    run_as_rank(work)


def _train(arguments: Arguments) -> None:
    """train one run, under torchrun or alone"""

    def work() -> None:
        study = load_started(arguments.study)
        run = study.run(arguments.experiment, arguments.run)
        if run.settings.portable:
            restart_pinned()
        from everyrank.train.job import Job, train

        train(Job.from_study(study, run, arguments.force))

    run_as_rank(work)


def _follow_up(arguments: Arguments) -> None:
    """run a job that follows training"""
    from everyrank.study.jobs import follow_up

    study = load_started(arguments.study)
    follow_up(study, study.run(arguments.experiment, arguments.run), arguments.job)


def _also_test(arguments: Arguments) -> None:
    """score a finished run on the datasets of its also_test_on"""

    def work() -> None:
        study = load_started(arguments.study)
        run = study.run(arguments.experiment, arguments.run)
        from everyrank.inference.scoring import also_test

        also_test(study, run)

    run_as_rank(work)


def _predict(arguments: Arguments) -> None:
    """write a finished run's predictions for new files"""
    from everyrank.inference.predicting import predict

    changes = dict(arguments.set)
    predict(arguments.run_dir, arguments.source, arguments.out, changes, arguments.device)


def _evaluate(arguments: Arguments) -> None:
    """print a finished run's metrics on other data"""
    from everyrank.inference.scoring import evaluate

    given = (arguments.run_dir, arguments.source, dict(arguments.set))
    echo(json.dumps(evaluate(*given, arguments.split, arguments.device)))


def key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, not {text}")
    try:
        return key.strip(), value if value == "," else yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"{value} is not a value as YAML writes it") from error


def _report(arguments: Arguments) -> None:
    """write the tables and the report from the records that there are"""
    from everyrank.report.page import write_report
    from everyrank.report.started import no_study, snapshots_in, started_study
    from everyrank.report.study_results import StudyResults

    def write(study: Study) -> None:
        write_report(StudyResults.gather(study))
        echo(f"Report: {study.layout.report.absolute()}")

    given = arguments.study
    if given.is_file() or (given.suffix in (".yaml", ".yml", ".json") and not given.is_dir()):
        write(load_started(given))
    elif snapshots := snapshots_in(given):
        with started_study(given, snapshots[0]) as study:
            write(study)
    else:
        raise no_study(given)


def _verify(arguments: Arguments) -> None:
    """exit with status 1 if a check has failed or a run has no result"""
    from everyrank.report.study_results import StudyResults

    StudyResults.gather(load_started(arguments.study)).gate(arguments.experiment)


_ARGUMENTS: dict[str, dict[str, Any]] = {
    "study": {"help": "a study file"},
    "dataset": {"help": "a name under datasets:"},
    "experiment": {"help": "a name under experiments:"},
    "run": {"nargs": "?", "help": "which run of a sweep"},
    "job": {"help": "its name, as in the rule <job>_<experiment>"},
    "run_dir": {"type": Path, "metavar": "RUN_DIR", "help": "a run's folder, or its best/ or ema/"},
    "source": {"metavar": "SOURCE", "help": "a file, folder or archive of the run's dataset kind"},
    "--out": {"type": Path, "required": True, "metavar": "FILE.csv", "help": "where to write"},
    "--set": {
        "type": key_and_value,
        "action": "append",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "a dataset key in which the new files differ, such as labels=test.csv",
    },
    "--split": {
        "choices": ("all", "train", "validation", "test"),
        "help": "default: test for the run's own source or one with a test split, else all",
    },
    "--device": {"choices": ("cpu", "cuda"), "help": "default: the run's, if this machine has it"},
    "--cores": {"type": int, "default": 1, "help": "processes to work with"},
    "--part": {"metavar": "2-of-4", "help": "do only this part, for a call without it to join"},
    "--dataset": {"metavar": "NAME", "help": "only this one of a mixture's datasets"},
    "--force": {"action": "store_true", "help": "start at step 0, whatever is stored"},
}


def add_commands(commands: Any) -> None:
    def add(name: str, action: Callable[[Arguments], None], *arguments: str) -> Any:
        parser = commands.add_parser(name, help=action.__doc__)
        parser.set_defaults(action=action)
        for argument in arguments:
            parser.add_argument(argument, **_ARGUMENTS[argument])
        return parser

    add("download", _download, "study", "dataset")
    add("shard", _shard, "study", "dataset", "--cores", "--part")
    add("tokenize", _tokenize, "study", "experiment", "run", "--dataset", "--cores", "--part")
    add("audit", _audit, "study", "dataset")
    add("train", _train, "study", "experiment", "run", "--force")
    add("follow-up", _follow_up, "job", "study", "experiment", "run")
    add("also-test", _also_test, "study", "experiment", "run")
    add("predict", _predict, "run_dir", "source", "--out", "--set", "--device")
    add("evaluate", _evaluate, "run_dir", "source", "--split", "--set", "--device")
    add("report", _report).add_argument(
        "study",
        nargs="?",
        type=Path,
        default=Path("results"),
        help="a study file, or a results folder for the study last started there",
    )
    add("verify", _verify, "study").add_argument("experiment", nargs="?", help="only this one")
