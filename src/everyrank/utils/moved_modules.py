"""Lets programs import modules under the names that earlier releases gave them."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# Below `everyrank`. A package's modules move with it, unless they have an entry of their own.
_MOVED = {
    "audit": "data.audit",
    "audit.job": "study.jobs",
    "checks": "report",
    "checks.audit": "study.jobs",
    "doctor": "cli.doctor",
    "errors": "utils.errors",
    "exact": "core",
    "exact.joining": "core.replicas",
    "exact.plan": "core.sampler",
    "figures": "utils.figures",
    "installation": "utils.installation",
    "launch": "workflow.launch",
    "launch.reproduce": "cli.reproduce.command",
    "music": "workflow",
    "music.generate": "workflow.released_rules",
    "panels": "utils.panels",
    "parallel": "strategies",
    "parallel.ranks": "core.ranks",
    "pipeline": "workflow",
    "progress": "utils.progress",
    "settings": "utils.settings",
    "shards": "data.shards",
    "shards.rows": "core.rows",
    "sources": "data.sources",
    "sources.build": "study.jobs",
    "sources.origins": "data.sources.settings",
    "storage": "utils.storage",
    "text": "utils.text",
    "trainer": "integrations",
    "training": "train",
    "using": "inference",
}


def current_name(name: str) -> str:
    """Return today's dotted name for a released one. Any other name stays as it is."""
    package, *parts = name.split(".")
    for length in range(len(parts) if package == "everyrank" else 0, 0, -1):
        if moved := _MOVED.get(".".join(parts[:length])):
            return ".".join([package, moved, *parts[length:]])
    return name


class _Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if current_name(name) == name or find_spec(current_name(name)) is None:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        moved = import_module(current_name(module.__name__))
        vars(module)["__getattr__"] = lambda name: getattr(moved, name)


def install() -> None:
    # First, or a folder of cached bytecode that an upgrade left behind would be found instead.
    sys.meta_path.insert(0, _Importer())
