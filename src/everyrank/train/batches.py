"""Which rows make up each step, and how they become a batch. No part of it depends on the ranks."""

from collections.abc import Mapping
from typing import Any

import torch

from everyrank.core.ledger import DATASET_BITS
from everyrank.core.prefetch import MicroBatch
from everyrank.core.rows import Rows, Span
from everyrank.core.sampler import Epochs, StepRows, StepSampler
from everyrank.core.seeding import seed_everything
from everyrank.data.mixtures import MixedSplit, Split
from everyrank.data.shards.codec import KEY
from everyrank.data.tokens.reader import TokenDataset
from everyrank.tasks.base import Row, SampleSpan, Task
from everyrank.tasks.mixture import MixturePlan
from everyrank.tasks.specialized import collate_rows
from everyrank.train.epochs import SplitEpochs, mixture_of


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


def _read(split: Split, span: Span) -> SampleSpan:
    position, start, stop = span
    if isinstance(split, MixedSplit):
        split, position = split.locate(position)
    if isinstance(split, TokenDataset):
        return SampleSpan(split.tokens_of(position, start, stop), start, stop)
    return SampleSpan(split[position], start, stop)


def read_rows(split: Split, rows: Rows, numbers: range) -> list[Row]:
    return [[_read(split, span) for span in rows[number]] for number in numbers]


class BatchSampler(StepSampler):
    """A task's steps on its training split. Unlike torch's class, it also reads the batches."""

    def __init__(self, task: Task, split: Split) -> None:
        self.task, self.split, settings = task, split, task.settings
        self.mixture: MixturePlan | None = None
        source: Epochs
        if isinstance(split, MixedSplit) or settings.balance:
            source, self.mixture = mixture_of(task, split)
        else:
            source = SplitEpochs(task, split)
        sizes = (settings.global_batch, settings.micro_batch, settings.epochs, settings.steps)
        super().__init__(source, *sizes)
        task.run_state.steps, task.run_state.steps_per_epoch = self.steps, self.plan.steps_per_epoch

    def evaluates_after(self, step: int) -> bool:
        """The last step is evaluated in any case."""
        every = self.task.settings.evaluate_every
        return self.plan.ends_epoch(step) if every is None else bool(every) and step % every == 0

    def datasets_of(self, step: StepRows, index: int) -> list[int]:
        """Return the number in the mixture of each row's dataset."""
        split, numbers = self.split, step.micro_batches[index]
        if not isinstance(split, MixedSplit):
            return [0] * len(numbers)
        return [split.dataset_at(step.rows[number][0].position) for number in numbers]

    def read(self, step: StepRows, index: int) -> MicroBatch:
        rows, batch = prepare(self.task, self.split, step, index)
        spans = [
            (dataset << DATASET_BITS | int(sample[KEY]), start, stop)
            # A row that was lost on the way is for the ledger to report.
            for dataset, row in zip(self.datasets_of(step, index), rows, strict=False)
            for sample, start, stop in row
        ]
        return MicroBatch(index, len(rows), spans, batch)


def prepare(task: Task, split: Split, step: StepRows, index: int) -> tuple[list[Row], Any]:
    """Read one micro-batch of a step, and return its rows and the batch made of them."""
    rows = read_rows(split, step.rows, step.micro_batches[index])
    task.run_state.step = step.number
    seed_everything(task.settings.seed, step.number, index, "prepare")
    return rows, collate_rows(task, rows, training=True)
