"""Prints the share of a training step that its fingerprint takes, for two models on one rank."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from common import write_study

from everyrank import load_study
from everyrank.core import prefetch
from everyrank.study.jobs import shard_dataset
from everyrank.train import step
from everyrank.train.job import Job, train

DATASETS = {
    "digits": {"kind": "images", "source": "mnist-5k"},
    "songs": {"kind": "midi", "source": "bach-chorales"},
}
BRIEF = {"parity_steps": 0, "check_repeatable": False, "max_test_samples": 1}
EXPERIMENTS = {
    "cnn": BRIEF | {"task": "cnn", "dataset": "digits", "steps": 30},
    "piano": BRIEF
    | {"task": "piano", "dataset": "songs", "steps": 3, "model": {"preset": "small"}},
}


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def run(*given: Any) -> Any:
        started = time.thread_time()
        found = function(*given)
        seconds.append(time.thread_time() - started)
        return found

    return run


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        study = load_study(write_study(Path(folder), DATASETS, EXPERIMENTS))
        for run in study.runs:
            shard_dataset(study, run.settings.dataset)
            steps, parts = list[float](), list[float]()
            with ExitStack() as stack:
                for owner, name, seconds in (
                    (step.TrainStep, "run", steps),
                    (step, "bit_sum", parts),
                    (prefetch, "content_crc", parts),
                ):
                    stack.enter_context(
                        patch.object(owner, name, timed(getattr(owner, name), seconds))
                    )
                train(Job.from_study(study, run))
            print(f"{run.experiment}: fingerprints take {sum(parts) / sum(steps):.2%} of a step")


if __name__ == "__main__":
    main()
