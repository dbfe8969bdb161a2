"""Finds the class that an experiment's `task` names."""

import importlib.util
import sys
from importlib import import_module
from typing import Any

from everyrank.errors import StudyError
from everyrank.study.experiments import Experiment
from everyrank.study.references import split_reference
from everyrank.study.tasks import TASKS
from everyrank.tasks.base import Task


def load_reference(reference: str) -> Any:
    """Import `file.py:name`. The modules beside the file become importable, as for a script."""
    path, name = split_reference(reference)
    spec = importlib.util.spec_from_file_location(f"everyrank_own_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    spec.loader.exec_module(module)
    return getattr(module, name)


def load_task(settings: Experiment, info: dict[str, Any]) -> Task:
    if settings.task in TASKS:
        module = import_module(f"everyrank.tasks.{settings.task}")
        kind = getattr(module, f"{settings.task.capitalize()}Task")
    else:
        kind = load_reference(settings.task)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise StudyError(f"{settings.task}: is not a task. Derive the class from everyrank.Task")
    if lacking := sorted(kind.__abstractmethods__):
        raise StudyError(f"{settings.task}: add the methods {', '.join(lacking)}")
    return kind(settings, info)
