"""The settings of a user's task that is one `Task` class, with no settings class of its own."""

import ast
from typing import Any

from everyrank.tasks.settings import Experiment
from everyrank.utils.import_graph import modules_behind, names_read_by, user_nodes

_OF_THE_LENGTH = {"steps", "epochs", "model_dump"}
_OF_THE_LENGTH |= {"estimated_stepping_batches", "max_epochs", "max_steps"}  # Lightning's names.


class CustomTask(Experiment):
    model: dict[str, Any] = {}

    @property
    def task_reference(self) -> str:
        return self.task

    def _defines(self, method: str) -> bool:
        nodes = user_nodes([self.task])
        return any(isinstance(node, ast.FunctionDef) and node.name == method for node in nodes)

    def depends_on_length(self) -> bool:
        return self._defines("lr_at_step") or bool(names_read_by([self.task]) & _OF_THE_LENGTH)

    @property
    def chooses(self) -> bool:
        names = (
            getattr(n, "attr", None) or getattr(n, "id", None) for n in user_nodes([self.task])
        )
        return super().chooses or "ReduceLROnPlateau" in names

    def panels_reference(self) -> str | None:
        return f"{self.task}.panels" if self._defines("panels") else None

    def sizes_to_split(self) -> dict[str, int] | None:
        return {} if self._defines("tensor_parallel_plan") else None

    def libraries(self) -> list[str]:
        imported = {name for module in modules_behind([self.task]) for name in module.libraries}
        return sorted(imported)
