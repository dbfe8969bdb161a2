"""Warns of a loss that is returned as a mean, which the loop would then divide a second time."""

from collections.abc import Callable

import torch

from everyrank.errors import describe
from everyrank.exact.seeding import seed_everything
from everyrank.progress import warn
from everyrank.shards.reader import ShardDataset
from everyrank.tasks.base import Task
from everyrank.tasks.objective import Objective
from everyrank.training.batches import Step, read_rows, to_device

# Given every row twice, a sum doubles and a mean stays. Dropout blurs both a little.
_MEANS_STAY_WITHIN = (0.7, 1.4)


@torch.no_grad()
def warn_of_a_mean(
    task: Task, make_spare: Callable[[], Objective], split: ShardDataset, step: Step
) -> None:
    numbers = step.micro_batches[0]
    if task.generates or len(numbers) < 2 or not task.settings.parity_steps:
        return
    spare, losses, counts = make_spare(), [], []
    half = numbers[: max(2, len(numbers) // 2)]
    for copies in (1, 2):
        rows = [row for _ in range(copies) for row in read_rows(split, step.rows, half)]
        seed_everything(task.settings.seed, "mean or sum")
        try:
            batch = task.prepare(rows, training=True)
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
