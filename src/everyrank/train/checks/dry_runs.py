"""Forward passes on a spare model that find common mistakes before they cost a run."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from everyrank.core.seeding import seed_everything
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Task
from everyrank.tasks.specialized import collate_rows, generates
from everyrank.tasks.train_module import TrainModule
from everyrank.train.batches import BatchSampler, Step, prepare, read_rows, to_device
from everyrank.train.model_factory import ModelFactory
from everyrank.utils.errors import StudyError, describe
from everyrank.utils.progress import warn

# Given every row twice, a sum doubles and a mean stays. Dropout blurs both a little.
_MEANS_STAY_WITHIN = (0.7, 1.4)


@torch.no_grad()
def warn_if_loss_is_a_mean(
    task: Task, make_spare: Callable[[], TrainModule], split: ShardDataset, step: Step
) -> None:
    numbers = step.micro_batches[0]
    if generates(task) or len(numbers) < 2 or not task.settings.parity_steps:
        return
    spare, losses, counts = make_spare(), [], []
    half = numbers[: max(2, len(numbers) // 2)]
    for copies in (1, 2):
        rows = [row for _ in range(copies) for row in read_rows(split, step.rows, half)]
        seed_everything(task.settings.seed, "mean or sum")
        try:
            batch = collate_rows(task, rows, training=True)
            losses.append(float(spare(to_device(batch, next(spare.parameters()).device)).total))
        except Exception as error:  # A model may rightly take only the batches of its own run.
            warn(f"could not try whether the loss is a sum, on {len(rows)} rows: {describe(error)}")
            return
        counts.append(spare.count(batch, len(rows)))
    low, high = _MEANS_STAY_WITHIN
    if losses[0] and counts[1] > high * counts[0] and low < losses[1] / losses[0] < high:
        warn(
            f"{task.settings.task}: loss seems to return a mean, not a sum: it stays the same when "
            "the rows are doubled. The loop divides by the step's count, so losses and gradients "
            f'would be {len(numbers)} times too small, or more. Use reduction="sum".'
        )


def check_batch_norm_rows(
    model: nn.Module, make_model: ModelFactory, sampler: BatchSampler
) -> None:
    """The trial is on a spare model, so that it leaves no trace in the run."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    steps = map(sampler.step, (1, min(sampler.steps, sampler.plan.steps_per_epoch)))
    step = next((step for step in steps if len(step.micro_batches[-1]) == 1), None)
    if not norms or step is None or generates(make_model.task):
        return
    _, batch = prepare(make_model.task, sampler.split, step, len(step.micro_batches) - 1)
    try:
        with torch.no_grad():
            make_model()(to_device(batch, make_model.device))
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise StudyError(
            f"step {step.number} ends with a micro-batch of one row, which this model's BatchNorm "
            f"cannot normalise. Choose a global_batch and micro_batch that leave no single row of "
            f"the {sampler.plan.rows_per_epoch:,}."
        ) from error
