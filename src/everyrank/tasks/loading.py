"""Builds the task that an experiment names."""

from typing import Any

from everyrank.tasks.base import Task
from everyrank.tasks.language.hub_kernels import block_hub_kernels
from everyrank.tasks.settings import Experiment
from everyrank.tasks.specialized import FineTuningTask, PackedTask, RolloutTask, hooks_of
from everyrank.utils.errors import StudyError
from everyrank.utils.user_code import is_user_code, load_reference


def load_task(settings: Experiment, info: dict[str, Any]) -> Task:
    if is_user_code(settings.task):
        block_hub_kernels()
    kind = load_reference(settings.task_reference)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise StudyError(f"{settings.task}: is not a task. Derive the class from everyrank.Task")
    if lacking := sorted(kind.__abstractmethods__):
        raise StudyError(f"{settings.task}: add the methods {', '.join(lacking)}")
    return _with_the_bases_it_uses(kind(settings, info))


def _with_the_bases_it_uses(task: Task) -> Task:
    """Earlier releases had every hook in `Task`, so a task may write one without its subclass."""
    kind = type(task)
    written = set(vars(task)).union(*(vars(base) for base in kind.__mro__ if base is not Task))
    bases = [
        base
        for base in (PackedTask, RolloutTask, FineTuningTask)
        if not isinstance(task, base)
        if written & hooks_of(base).keys()
    ]
    if bases:
        defaults = {"generates": False} if "generates" not in written else {}
        task.__class__ = type(kind.__name__, (kind, *bases), defaults)
    return task
