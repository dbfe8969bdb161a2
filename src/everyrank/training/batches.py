"""Which rows make up each step, and how they become a batch. No part of it depends on the ranks."""

import math
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from everyrank.shards.order import derive_seed, permutation
from everyrank.shards.reader import ShardDataset
from everyrank.shards.rows import Positions, Rows
from everyrank.tasks.base import Excerpt, Row, Task


def seed_everything(*parts: object) -> None:
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def to_device(batch: Any, device: torch.device) -> Any:
    """Copy every tensor of a batch, also on the CPU: BLAS results depend on memory alignment."""
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.is_cpu:
            return batch.pin_memory().to(device, non_blocking=True)
        return batch.to(device, copy=True)
    if isinstance(batch, Mapping):
        return {name: to_device(value, device) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [to_device(value, device) for value in batch]
        return getattr(batch, "_make", type(batch))(moved)
    return batch


def chosen_samples(split: ShardDataset, most: int | None) -> Positions:
    if most is None:
        return np.arange(len(split))
    return np.sort(permutation(len(split), split.manifest.fingerprint, "subset")[:most])


def cut(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def lay_out(task: Task, split: ShardDataset, order: Positions, training: bool) -> Rows:
    return task.rows(order, split.index["length"][order].astype(np.int64), training)


def read_rows(split: ShardDataset, rows: Rows, numbers: range) -> list[Row]:
    return [
        [Excerpt(split[position], start, stop) for position, start, stop in rows[number]]
        for number in numbers
    ]


class Step(NamedTuple):
    number: int
    """Counted from 1, as epochs are."""
    epoch: int
    rows: Rows
    micro_batches: list[range]
    ends_epoch: bool


class Timetable:
    """Gives any step directly from its number."""

    def __init__(self, task: Task, split: ShardDataset) -> None:
        self._task, self._split, settings = task, split, task.settings
        self.samples = chosen_samples(split, settings.max_samples)
        self._epoch, self._rows = 1, self._lay_out(1)
        self.rows_per_epoch = len(self._rows)
        self.steps_per_epoch = math.ceil(self.rows_per_epoch / settings.global_batch)
        self.steps = settings.steps or (settings.epochs or 0) * self.steps_per_epoch

    def _lay_out(self, epoch: int) -> Rows:
        fingerprint, seed = self._split.manifest.fingerprint, self._task.settings.seed
        order = self.samples[permutation(len(self.samples), fingerprint, seed, epoch)]
        return lay_out(self._task, self._split, order, training=True)

    def step(self, number: int) -> Step:
        settings = self._task.settings
        finished_epochs, within = divmod(number - 1, self.steps_per_epoch)
        if self._epoch != finished_epochs + 1:
            self._epoch, self._rows = finished_epochs + 1, self._lay_out(finished_epochs + 1)
        first = within * settings.global_batch
        rows = range(first, min(first + settings.global_batch, self.rows_per_epoch))
        ends_epoch = rows.stop == self.rows_per_epoch
        return Step(number, self._epoch, self._rows, cut(rows, settings.micro_batch), ends_epoch)
