"""`everyrank predict` and `everyrank evaluate`."""

import argparse
import json
from pathlib import Path
from typing import Any

from everyrank.study.document import parse_value
from everyrank.utils.errors import StudyError
from everyrank.utils.progress import echo


def key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, not {text}")
    try:
        return key.strip(), parse_value(value)
    except StudyError as error:
        raise argparse.ArgumentTypeError(f"{value} is not a value as YAML writes it") from error


def _predict(given: argparse.Namespace) -> None:
    from everyrank.inference.predicting import predict

    predict(given.run_dir, given.source, given.out, dict(given.set), given.device)


def _evaluate(given: argparse.Namespace) -> None:
    from everyrank.inference.scoring import evaluate

    scores = evaluate(given.run_dir, given.source, dict(given.set), given.split, given.device)
    echo(json.dumps(scores))


def add_commands(commands: Any) -> None:
    predict = commands.add_parser("predict", help="write a run's predictions for new files")
    predict.set_defaults(action=_predict)
    evaluate = commands.add_parser("evaluate", help="print a run's metrics on other data")
    evaluate.set_defaults(action=_evaluate)
    for add in (predict.add_argument, evaluate.add_argument):
        add("run_dir", type=Path, metavar="RUN_DIR", help="a run's folder, or its best/ or ema/")
        add("source", metavar="SOURCE", help="a file, folder or archive of the run's dataset kind")
        add(
            "--set",
            type=key_and_value,
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="a dataset key in which the new files differ, such as labels=test.csv",
        )
        add("--device", choices=("cpu", "cuda"), help="default: the run's, if this machine has it")
    predict.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    evaluate.add_argument(
        "--split",
        choices=("all", "train", "validation", "test"),
        help="default: test for the run's own source or one with a test split, else all",
    )
