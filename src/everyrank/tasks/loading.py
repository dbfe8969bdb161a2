"""Builds the task that an experiment names."""

from typing import Any

from everyrank.tasks.base import Task
from everyrank.tasks.language.hub_kernels import block_hub_kernels
from everyrank.tasks.lightning.module import lightning_base
from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import StudyError
from everyrank.utils.user_code import is_user_code, load_reference


def load_task(settings: Experiment, info: dict[str, Any]) -> Task:
    if is_user_code(settings.task):
        block_hub_kernels()
    kind = load_reference(settings.task_reference)
    if lightning_base(kind):
        from everyrank.tasks.lightning.task import LightningTask  # Late: it needs torchmetrics.

        return LightningTask(settings, info, kind)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise StudyError(
            f"{settings.task}: is not a task. Derive it from everyrank.Task or LightningModule"
        )
    if lacking := sorted(kind.__abstractmethods__):
        raise StudyError(f"{settings.task}: add the methods {', '.join(lacking)}")
    return kind(settings, info)
