"""The corrections that concern every task. A task's own are on its settings class."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from safetensors import safe_open

from everyrank.study.run_folder import RunFolder, tag_of
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.corrections import Correction, Stored
from everyrank.utils.user_code import is_user_code


def _custom_tensors(stored: Stored, dtype: str) -> Iterator[Any]:
    """Yield a custom task's weights and buffers of one type. No built-in task has the trait."""
    if not is_user_code(stored.record["settings"]["task"]):
        return
    found = RunFolder(stored.folder).checkpoints_tagged(tag_of(stored.record["resume_digest"]))
    files = [stored.folder / WEIGHTS, *(f for last in found[-1:] for f in last.glob("*.safet*"))]
    for path in filter(lambda path: path.is_file(), files):
        with safe_open(path, framework="np") as file:
            for name in file.keys():  # noqa: SIM118
                is_model = path.name == WEIGHTS or name.startswith(("model/", "buffers/"))
                if is_model and file.get_slice(name).get_dtype() == dtype:
                    yield file.get_tensor(name)


_OF_EVERY_TASK = (
    Correction(
        "float64-gradients",
        "the gradients of float64 weights keep their precision",
        lambda stored: any(True for _ in _custom_tensors(stored, "F64")),
    ),
    Correction(
        "large-integer-buffers",
        "integer buffers above 2^53 keep their values",
        lambda stored: any((np.abs(t) >= 2**53).any() for t in _custom_tensors(stored, "I64")),
    ),
)


def corrections_of(settings: Experiment) -> tuple[Correction, ...]:
    return (*_OF_EVERY_TASK, *settings.corrections)
