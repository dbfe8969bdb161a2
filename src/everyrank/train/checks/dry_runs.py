"""Forward passes on a spare model that find common mistakes before they cost a run."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from everyrank.core.sampler import StepRows
from everyrank.core.seeding import seed_everything
from everyrank.data.mixtures import Split
from everyrank.tasks.base import Row, Task
from everyrank.tasks.embedding import EmbeddingTask
from everyrank.tasks.specialized import collate_rows, generates
from everyrank.tasks.train_module import TrainModule
from everyrank.train.batches import BatchSampler, prepare, read_rows, to_device
from everyrank.train.model_factory import ModelFactory
from everyrank.utils.errors import StudyError, describe
from everyrank.utils.progress import warn
from everyrank.utils.user_code import is_user_code

# Given every row twice, a sum doubles and a mean stays. Dropout blurs both a little.
_MEANS_STAY_WITHIN = (0.7, 1.4)


@torch.no_grad()
def warn_of_means(
    task: Task, make_spare: Callable[[], TrainModule], split: Split, step: StepRows
) -> None:
    """A loss or a metric that is returned as a batch's mean would be divided a second time."""
    numbers, is_custom = step.micro_batches[0], is_user_code(task.settings.task)
    is_a_sum_of_rows = not (generates(task) or isinstance(task, EmbeddingTask))
    if not (is_custom and is_a_sum_of_rows and numbers[1:] and task.settings.parity_steps):
        return
    half, spare = read_rows(split, step.rows, numbers[: max(2, len(numbers) // 2)]), make_spare()
    try:
        (once, count), (twice, doubled) = (_sums_of(spare, half * copies) for copies in (1, 2))
    except Exception as error:  # A model may rightly take only the batches of its own run.
        warn(f"could not try whether the loss is a sum, on doubled rows: {describe(error)}")
        return
    low, high = _MEANS_STAY_WITHIN
    means = [n for n in once if once[n] and low < twice.get(n, 0) / once[n] < high]
    if "loss" in means and doubled > high * count:
        warn(
            f"{task.settings.task}: loss seems to return a mean, not a sum: it stays the same when "
            "the rows are doubled. The loop divides by the step's count, so losses and gradients "
            f'would be {len(numbers)} times too small, or more. Use reduction="sum".'
        )
    elif means and doubled > high * count:
        warn(
            f"{task.settings.task}: {', '.join(means)} stays the same when the rows are doubled, "
            "so it seems to be a batch's mean. It is divided by the count again, and will be far "
            "too small. Return a sum, or Mean(total, terms)."
        )


def _sums_of(spare: TrainModule, rows: list[Row]) -> tuple[dict[str, float], float]:
    """Return the numbers that the loop would divide by the count, and that count."""
    task, device = spare.task, next(spare.parameters()).device
    seed_everything(task.settings.seed, "mean or sum")
    batch = collate_rows(task, rows, training=True)
    loss = spare.train()(to_device(batch, device))
    found = {"loss": loss.total} | {f"the metric {k}": v for k, v in loss.metrics.items()}
    if type(task).evaluate is not Task.evaluate:
        held_out = to_device(collate_rows(task, rows, training=False), device)
        scores = spare.eval()(held_out, evaluating=True)
        found |= {f"evaluate's {name}": value for name, value in scores.items()}
    scalars = {n: v for n, v in found.items() if not isinstance(v, list | tuple | dict | str)}
    sums = {name: float(value) for name, value in scalars.items() if not getattr(value, "ndim", 0)}
    return sums, spare.count(batch, len(rows))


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
