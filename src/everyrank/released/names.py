"""Modules that have moved. `everyrank init` of release 7ebf85f copied scripts that import them."""

import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "everyrank.checks": {},
    "everyrank.checks.audit": {"audit": "everyrank.audit.job:audit"},
    "everyrank.checks.evidence": {"Evidence": "everyrank.report.evidence:Evidence"},
    "everyrank.music": {},
    "everyrank.music.generate": {
        "generate_for_run": "everyrank.released.workflow:generate_for_run"
    },
    "everyrank.sources.build": {"shard_dataset": "everyrank.study.jobs:shard_dataset"},
}


class _Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        for name, home in MOVED[module.__name__].items():
            setattr(module, name, pkgutil.resolve_name(home))


def install() -> None:
    # First, or a folder of cached bytecode that an upgrade left behind would be found instead.
    sys.meta_path.insert(0, _Importer())
