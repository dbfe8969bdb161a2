"""Gives a peer the very rows that an everyrank experiment trains on, and times its steps."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import TrainerCallback

from everyrank import ShardDataset, Task, load_study
from everyrank.tasks.base import Row
from everyrank.tasks.loading import load_task
from everyrank.train.batches import BatchSampler, read_rows


def load_experiment(study_file: str | Path, name: str) -> tuple[Task, ShardDataset]:
    study = load_study(study_file)
    settings = study.run(name).settings
    data = study.layout.data(settings.dataset)
    info = json.loads((data / "dataset.json").read_text())["info"]
    return load_task(settings, info), ShardDataset(data / "train")


def micro_batches(task: Task, split: ShardDataset) -> Iterator[list[Row]]:
    sampler = BatchSampler(task, split)
    for step in map(sampler.step, range(1, sampler.steps + 1)):
        for numbers in step.micro_batches:
            yield read_rows(split, step.rows, numbers)


class StepClock(TrainerCallback):
    """Leaves out a trainer's set-up, as everyrank's own figure does."""

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._started = time.perf_counter()

    def on_train_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self._started
