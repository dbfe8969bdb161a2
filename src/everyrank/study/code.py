"""Tells a user's edit of everyrank's source from an upgrade.

`shipped.json` has the digests of the modules as they were shipped. A module that matches it does
not count towards a run's code: results are then outdated only by a `Correction`. Any other module
counts by its syntax tree, as a user's own do. `make shipped` writes the file.
"""

import json
from functools import cache

from everyrank.utils import import_graph
from everyrank.utils.import_graph import Module, modules_behind
from everyrank.utils.storage import sha256_of

_DIGITS = 16


def _digests(module: Module) -> set[str]:
    """That of the bytes holds under any Python, and that of the syntax through a new comment."""
    return {sha256_of(module.path)[:_DIGITS], module.digest[:_DIGITS]}


@cache
def _shipped() -> dict[str, str]:
    return json.loads((import_graph.PACKAGE / "shipped.json").read_bytes())


def _is_as_shipped(module: Module) -> bool:
    known = _shipped().get(module.name, "").split()
    return not (module.is_user_code or _digests(module).isdisjoint(known))


def code_digests(*references: str) -> dict[str, str]:
    """Return a digest for each module behind the references that a user has written or edited."""
    digests: dict[str, str] = {}
    for module in modules_behind(references):
        if not _is_as_shipped(module):  # Two folders may each have a module of one name.
            digests[module.name] = digests.get(module.name, "") + module.digest
    return digests


def digests_to_ship() -> str:
    package = import_graph.PACKAGE
    files = (path.relative_to(package.parent).with_suffix("") for path in package.rglob("*.py"))
    modules = modules_behind(".".join(file.parts) for file in files)
    return json.dumps({m.name: " ".join(sorted(_digests(m))) for m in modules}, indent=0)


if __name__ == "__main__":
    print(digests_to_ship())
