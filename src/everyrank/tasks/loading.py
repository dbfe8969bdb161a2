"""Builds the task that an experiment names."""

from typing import Any

from everyrank.errors import StudyError
from everyrank.own_code import load_reference
from everyrank.tasks.base import Task
from everyrank.tasks.settings import Experiment


def load_task(settings: Experiment, info: dict[str, Any]) -> Task:
    kind = load_reference(settings.task_reference)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise StudyError(f"{settings.task}: is not a task. Derive the class from everyrank.Task")
    if lacking := sorted(kind.__abstractmethods__):
        raise StudyError(f"{settings.task}: add the methods {', '.join(lacking)}")
    return kind(settings, info)
