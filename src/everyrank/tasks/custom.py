"""The settings of a user's task that is one `Task` class, with no settings class of its own."""

import ast
from typing import Any

from everyrank.tasks.settings import Experiment
from everyrank.utils.import_graph import modules_behind
from everyrank.utils.user_code import parse


class CustomTask(Experiment):
    model: dict[str, Any] = {}

    @property
    def task_reference(self) -> str:
        return self.task

    def _defines(self, method: str) -> bool:
        """Read the source, since importing it would import torch. A base class may have it."""
        own_files = (module.path for module in modules_behind([self.task]) if module.is_user_code)
        nodes = (node for path in own_files for node in ast.walk(parse(path)))
        return any(isinstance(node, ast.FunctionDef) and node.name == method for node in nodes)

    def panels_reference(self) -> str | None:
        return f"{self.task}.panels" if self._defines("panels") else None

    def sizes_to_split(self) -> dict[str, int] | None:
        return {} if self._defines("tensor_parallel_plan") else None

    def libraries(self) -> list[str]:
        imported = {name for module in modules_behind([self.task]) for name in module.libraries}
        return sorted(imported)
