"""`repeatable`: a micro-batch gives the same bits again, whatever was computed in between."""

from collections.abc import Callable
from typing import Any

import torch

from everyrank.core.fingerprints import content_crc
from everyrank.core.sampler import StepRows
from everyrank.core.seeding import seed_everything
from everyrank.data.mixtures import Split
from everyrank.tasks.base import Task, each_phase, pass_name
from everyrank.tasks.specialized import PackedTask, generates
from everyrank.tasks.train_module import TrainModule
from everyrank.train.batches import prepare, read_rows, to_device
from everyrank.train.splits import reopened
from everyrank.utils.checks import check_result
from everyrank.utils.errors import TrainingError
from everyrank.utils.storage import Record

_USE_GLOBAL_GENERATORS = (
    "It may keep state between calls, or draw from a generator of its own such as default_rng. "
    "Use the global generators of torch, NumPy or random, and keep state in buffers."
)


def _contents(value: Any) -> int:
    return content_crc(value, from_device=True)


def _batch_method(task: Task) -> str:
    return "prepare" if isinstance(task, PackedTask) else "make_batch"


def trial(
    task: Task,
    spare: TrainModule | None,
    split: Split,
    step: StepRows,
    index: int,
    caches: set[str],
) -> dict[str, int]:
    """Return what each of the task's methods made of one micro-batch."""
    _, batch = prepare(task, split, step, index)
    made = {_batch_method(task): _contents(batch)}
    if spare is None:
        return made
    device = next(spare.parameters()).device
    buffers = {f"model.{n}": b.clone() for n, b in spare.model.named_buffers() if n not in caches}
    if generates(task):
        batch = spare.eval().roll_out(to_device(batch, device), step.number)
        made["roll_out"] = _contents(batch)
    current, losses = task.run_state.phase, []
    for _ in each_phase(task):
        seed_everything(task.settings.seed, step.number, index, pass_name(task))
        losses.append(spare.train()(to_device(batch, device)).total)
        losses[-1].backward()
    task.run_state.phase = current
    made["loss"] = _contents([losses, [parameter.grad for parameter in spare.parameters()]])
    spare.zero_grad()
    spare.set_buffers(buffers)
    return made


def _cause(task: Task, method: str, cached: Split, fresh: Split, step: StepRows) -> str:
    samples = (read_rows(split, step.rows, step.micro_batches[0]) for split in (cached, fresh))
    in_memory, on_disk = (_contents(rows) for rows in samples)
    if method == _batch_method(task) and in_memory != on_disk:
        return "It changes its samples, which stay in memory for the next epoch. Copy them first."
    return _USE_GLOBAL_GENERATORS


def check_repeatable(
    task: Task,
    make_spare: Callable[[], TrainModule],
    split: Split,
    step: StepRows,
    caches: set[str],
) -> Record:
    """Compute a step's first micro-batch from the disk, then another, then the first again.

    The step itself has used the first one by now, so a sample that it changed is noticed.
    """
    settings = task.settings
    one_thread = settings.device == "cpu" and settings.threads == 1
    kernels_repeat = one_thread or torch.are_deterministic_algorithms_enabled()
    spare = make_spare() if settings.parity_steps and kernels_repeat else None
    fresh = reopened(task, split)
    first = trial(task, spare, fresh, step, 0, caches)
    if len(step.micro_batches) > 1:
        trial(task, None if generates(task) else spare, fresh, step, 1, caches)
    again = trial(task, spare, split, step, 0, caches)
    for method in first:
        if first[method] != again[method]:
            raise TrainingError(
                f"{settings.task} failed the check repeatable: {method} gave other bits for the "
                "same micro-batch, so the run could not be reproduced. "
                f"{_cause(task, method, split, fresh, step)} "
                "To train all the same, set check_repeatable: false."
            )
    return check_result("repeatable", 0, 0, f"{', '.join(first)} gave the same bits a second time")
