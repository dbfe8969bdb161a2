"""Which rows make up each step, and how they become a batch. No part of it depends on the ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from everyrank.core.order import permutation
from everyrank.core.prefetch import MicroBatch
from everyrank.core.rows import Positions, Rows, WholeSamples
from everyrank.core.sampler import StepRows, StepSampler
from everyrank.core.seeding import seed_everything
from everyrank.data.shards.codec import KEY
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Row, SampleSpan, Task
from everyrank.tasks.specialized import PackedTask, collate_rows


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def to_device(batch: Any, device: torch.device) -> Any:
    """Copy every tensor of a batch, also on the CPU: BLAS results depend on memory alignment."""
    if isinstance(batch, torch.Tensor):
        can_pin = device.type == "cuda" and batch.is_cpu and _is_dense(batch)
        # `pin_memory` keeps the strides, and so cannot write an expanded tensor.
        staged = batch.contiguous() if can_pin and 0 in batch.stride() else batch
        staged = staged.pin_memory() if can_pin else staged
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


class BatchSampler(StepSampler):
    """A task's steps on its training split. Unlike torch's class, it also reads the batches."""

    def __init__(self, task: Task, split: ShardDataset) -> None:
        self.task, self.split, settings = task, split, task.settings
        super().__init__(
            chosen_samples(split, settings.max_samples),
            (split.manifest.fingerprint, settings.seed),
            settings.global_batch,
            settings.micro_batch,
            settings.epochs,
            settings.steps,
        )

    def lengths(self, samples: Positions) -> Positions:
        return sample_lengths(self.task, self.split, samples)

    def build_rows(self, order: Positions) -> Rows:
        return build_rows(self.task, self.split, order, training=True)

    def read(self, step: StepRows, index: int) -> MicroBatch:
        rows, batch = prepare(self.task, self.split, step, index)
        spans = [(int(sample[KEY]), start, stop) for row in rows for sample, start, stop in row]
        return MicroBatch(index, len(rows), spans, batch)


def prepare(task: Task, split: ShardDataset, step: StepRows, index: int) -> tuple[list[Row], Any]:
    """Read one micro-batch of a step, and return its rows and the batch made of them."""
    rows = read_rows(split, step.rows, step.micro_batches[index])
    seed_everything(task.settings.seed, step.number, index, "prepare")
    return rows, collate_rows(task, rows, training=True)
