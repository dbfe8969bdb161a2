"""`uses`: frozen models of other runs, such as a teacher."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path

from torch import nn

from everyrank.study.run_folder import RunFolder
from everyrank.tasks.base import Task
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.storage import Record, sha256_of


class FrozenModels(Mapping[str, nn.Module]):
    """Each is loaded when it is first asked for, so a finished student can do without them."""

    def __init__(self, names: list[str], load: Callable[[str], nn.Module]) -> None:
        self._names, self._load = names, cache(lambda name: load(name).requires_grad_(False))

    def __getitem__(self, name: str) -> nn.Module:
        if name not in self._names:
            raise StudyError(f"the task asks for the model '{name}'. Add  uses: {{{name}: RUN}}")
        return self._load(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def build_model(task: Task) -> nn.Module:
    """A task may make its model of a used one, and the checks build it again, so it gets copies."""
    shared = task.run_state.uses
    task.run_state.uses = FrozenModels(list(shared), lambda name: deepcopy(shared[name]))
    try:
        return task.build_model()
    finally:
        task.run_state.uses = shared


def find_used_weights(folder: Path, record: Record, name: str) -> Path:
    """Look where a stored run's frozen model was, and where it is if it has moved with the run."""
    recorded = record["used_weights"][name]
    for path in filter(Path.is_file, RunFolder(folder).weights_like(recorded, record)):
        if sha256_of(path) == record["used"][name]:
            return path.resolve()
    raise DataError(
        f"{folder}: uses the weights in {recorded}, which are gone or have changed. Restore them "
        "there, or beside the run as they lay."
    )
