"""Which rows make up each step, and how they become a batch. No part of it depends on the ranks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from everyrank.core.order import permutation
from everyrank.core.rows import Positions, Rows, WholeSamples
from everyrank.core.sampler import StepPlan
from everyrank.core.seeding import seed_everything
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Row, SampleSpan, Task
from everyrank.tasks.specialized import PackedTask, collate_rows


def to_device(batch: Any, device: torch.device) -> Any:
    """Copy every tensor of a batch, also on the CPU: BLAS results depend on memory alignment."""
    if isinstance(batch, torch.Tensor):
        staged = batch.pin_memory() if device.type == "cuda" and batch.is_cpu else batch
        return staged.to(device, copy=True, non_blocking=device.type != "cpu")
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


def sample_lengths(task: Task, split: ShardDataset, positions: Positions) -> Positions:
    if isinstance(task, PackedTask):
        return task.sample_lengths(split, positions)
    return split.index["length"][positions].astype("int64")


def build_rows(task: Task, split: ShardDataset, order: Positions, training: bool) -> Rows:
    lengths = sample_lengths(task, split, order)
    if isinstance(task, PackedTask):
        return task.rows(order, lengths, training)
    return WholeSamples(order, lengths)


def read_rows(split: ShardDataset, rows: Rows, numbers: range) -> list[Row]:
    return [
        [SampleSpan(split[position], start, stop) for position, start, stop in rows[number]]
        for number in numbers
    ]


class Step(NamedTuple):
    number: int
    """Counted from 1, as epochs are."""
    epoch: int
    rows: Rows
    micro_batches: list[range]
    ends_epoch: bool


class BatchSampler:
    """Gives any step directly from its number."""

    def __init__(self, task: Task, split: ShardDataset) -> None:
        self.task, self.split, settings = task, split, task.settings
        self.samples = chosen_samples(split, settings.max_samples)
        self._epoch, self._rows = 1, self._rows_of_epoch(1)
        self.plan = StepPlan(len(self._rows), settings.global_batch, settings.micro_batch)
        self.steps = settings.steps or (settings.epochs or 0) * self.plan.steps_per_epoch

    def _rows_of_epoch(self, epoch: int) -> Rows:
        fingerprint, seed = self.split.manifest.fingerprint, self.task.settings.seed
        order = self.samples[permutation(len(self.samples), fingerprint, seed, epoch)]
        return build_rows(self.task, self.split, order, training=True)

    def step(self, number: int) -> Step:
        plan, epoch = self.plan, self.plan.epoch_of(number)
        if self._epoch != epoch:
            self._epoch, self._rows = epoch, self._rows_of_epoch(epoch)
        return Step(number, epoch, self._rows, plan.micro_batches(number), plan.ends_epoch(number))


def prepare(task: Task, split: ShardDataset, step: Step, slot: int) -> tuple[list[Row], Any]:
    """Read one micro-batch of a step, and return its rows and the batch made of them."""
    rows = read_rows(split, step.rows, step.micro_batches[slot])
    seed_everything(task.settings.seed, step.number, slot, "prepare")
    return rows, collate_rows(task, rows, training=True)
