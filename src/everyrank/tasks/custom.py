"""The settings of a user's task that is one `Task` class, with no settings class of its own."""

import ast
from collections.abc import Iterator
from typing import Any

from everyrank.tasks.settings import Experiment
from everyrank.utils.import_graph import modules_behind
from everyrank.utils.user_code import parse


class CustomTask(Experiment):
    model: dict[str, Any] = {}

    @property
    def task_reference(self) -> str:
        return self.task

    def _nodes(self) -> Iterator[ast.AST]:
        """Read the source, since importing it would import torch. Base classes count too."""
        files = (module.path for module in modules_behind([self.task]) if module.is_user_code)
        return (node for path in files for node in ast.walk(parse(path)))

    def _defines(self, method: str) -> bool:
        return any(isinstance(n, ast.FunctionDef) and n.name == method for n in self._nodes())

    def depends_on_length(self) -> bool:
        read = {node.attr for node in self._nodes() if isinstance(node, ast.Attribute)}
        return self._defines("lr_at_step") or bool(read & {"steps", "epochs", "model_dump"})

    def panels_reference(self) -> str | None:
        return f"{self.task}.panels" if self._defines("panels") else None

    def sizes_to_split(self) -> dict[str, int] | None:
        return {} if self._defines("tensor_parallel_plan") else None

    def libraries(self) -> list[str]:
        imported = {name for module in modules_behind([self.task]) for name in module.libraries}
        return sorted(imported)
