"""The table of tasks."""

from everyrank.tasks.custom import CustomTask
from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import StudyError, suggest
from everyrank.utils.import_graph import settings_class
from everyrank.utils.user_code import is_user_code, load_reference

TASKS = {
    "cnn": "everyrank.tasks.cnn.settings:Cnn",
    "mlp": "everyrank.tasks.mlp.settings:Mlp",
    "piano": "everyrank.tasks.piano.settings:Piano",
    "lm": "everyrank.tasks.lm.settings:Lm",
    "grpo": "everyrank.tasks.grpo.settings:Grpo",
    "dpo": "everyrank.tasks.dpo.settings:Dpo",
}


def task_named(task: str) -> type[Experiment]:
    """Return a task's settings class."""
    if task in TASKS:
        return load_reference(TASKS[task])
    if not is_user_code(task):
        raise StudyError(f"unknown task '{task}'; {suggest(task, [*TASKS, 'file.py:ClassName'])}")
    return settings_class(task, Experiment) or CustomTask
