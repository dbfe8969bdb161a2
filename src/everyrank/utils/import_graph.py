"""Follows imports through everyrank's code and a user's, without running any of it."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from everyrank.utils.errors import StudyError
from everyrank.utils.installation import IS_WHEEL, PACKAGE
from everyrank.utils.storage import sha256_of
from everyrank.utils.user_code import (
    definition_of,
    is_user_code,
    parse,
    split_reference,
    subclass_named,
)

T = TypeVar("T")
_CACHE_VERSION = 2
_HAS_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Module:
    name: str
    """Its file below the folder that it is imported from, which a move does not change."""
    path: Path
    is_user_code: bool
    digest: str
    """Of its syntax tree, so that comments, docstrings and formatting do not count."""
    libraries: frozenset[str]
    """The installed packages that it imports, if it is a user's."""


class _Source(NamedTuple):
    digest: str
    imports: list[tuple[int, str]]
    """The leading dots and the dotted name of each. `from a import b` gives `a.b`."""


PARSED: dict[str, Any] = {}
"""What each file's text gave, by its hash. Parsing all would add a second to every plan."""


def _parsed(path: Path) -> _Source:
    tree, imports = parse(path), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports += [(node.level, prefix + alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == PACKAGE.name:
            imports.append((0, f"{PACKAGE.name}.{node.attr}"))
        elif isinstance(node, ast.Name) and node.id == "__import__":
            imports.append((0, "importlib"))
        elif isinstance(node, _HAS_DOCSTRING) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return _Source(hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), imports)


def _source(path: Path) -> _Source:
    key = f"{sys.implementation.cache_tag} {_CACHE_VERSION} {path.is_file() and sha256_of(path)}"
    if key not in PARSED:
        PARSED[key] = _parsed(path)
    return _Source(*PARSED[key])


@cache
def _in_everyrank(dotted: str) -> tuple[Path, ...]:
    return tuple(filter(_counts_by_source, _files_of(PACKAGE.parent, dotted)))


def _counts_by_source(path: Path) -> bool:
    """In a checkout, each task's and kind's own modules are the user's to edit."""
    folders = (PACKAGE / "tasks", PACKAGE / "data" / "sources")
    return not IS_WHEEL and any(folder in path.parents[1:] for folder in folders)


def _files_of(root: Path, dotted: str) -> Iterator[Path]:
    """Yield what importing a dotted name from `root` runs: each package, and then the module."""
    for part in dotted.split("."):
        if (root / part / "__init__.py").is_file():
            yield root / part / "__init__.py"
        elif (root / f"{part}.py").is_file():
            yield root / f"{part}.py"
            return
        root = root / part


def _own_roots(references: list[str]) -> list[Path]:
    folders = [
        split_reference(reference)[0].parent for reference in filter(is_user_code, references)
    ]
    folders += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    # A cluster's `module load` puts installed libraries on PYTHONPATH.
    return [f.resolve() for f in folders if f.name not in ("site-packages", "dist-packages")]


def _entry_file(reference: str) -> Path:
    if is_user_code(reference):
        path = split_reference(reference)[0]
        return path.parent.resolve() / path.name
    module = reference.partition(":")[0]
    path = PACKAGE.parent / f"{module.replace('.', '/')}.py"
    if not path.is_file():
        raise StudyError(f"{module} is not a module of everyrank. Name a file as file.py:name")
    return path


def _follow(waiting: list[tuple[Path, bool]], roots: list[Path], found: dict[Path, Module]) -> None:
    while waiting:
        path, own = waiting.pop()
        if path in found:
            continue
        source, libraries = _source(path), set()
        for dots, dotted in source.imports:
            package = dotted.partition(".")[0]
            if package == PACKAGE.name and not dots:
                waiting += [(file, False) for file in _in_everyrank(dotted)]
            elif own:
                places = [path.parents[dots - 1]] if dots else roots
                files = [file for place in places for file in _files_of(place, dotted)]
                waiting += [(file, True) for file in files]
                if not (files or dots or package in sys.stdlib_module_names):
                    libraries.add(package)
        homes = (root for root in (roots if own else [PACKAGE.parent]) if path.is_relative_to(root))
        name = path.relative_to(next(homes, path.parent)).as_posix()
        found[path] = Module(name, path, own, source.digest, frozenset(libraries))


def modules_behind(references: Iterable[str]) -> list[Module]:
    """Return the modules that the references are in, and all that those import in turn.

    A user's modules are those beside the named files and on PYTHONPATH. If one of them imports by
    a computed name, as a registry of models does, their packages count whole.
    """
    references = list(references)
    roots, found = _own_roots(references), dict[Path, Module]()
    entries = [(_entry_file(reference), is_user_code(reference)) for reference in references]
    _follow([(file, own) for file, own in entries if own or _counts_by_source(file)], roots, found)
    own = [module for module in found.values() if module.is_user_code]
    imported = {name.partition(".")[0] for m in own for _, name in _source(m.path).imports}
    if imported & {"importlib", "pkgutil"}:
        packages = [root / name for root in roots for name in imported - {PACKAGE.name, ""}]
        _follow([(file, True) for p in packages for file in p.rglob("*.py")], roots, found)
    return sorted(found.values(), key=lambda module: (module.name, module.digest))


def code_digests(*references: str) -> dict[str, str]:
    """Return a digest for each module behind the references, by its name."""
    digests: dict[str, str] = {}
    for module in modules_behind(references):  # Two folders may each have a module of one name.
        digests[module.name] = digests.get(module.name, "") + module.digest
    return digests


def settings_class(reference: str, base: type[T]) -> type[T] | None:
    """Return the user's class if it derives from `base`, however indirectly.

    Importing a task would import torch, which planning has to do without. So the file is only
    imported if it, or a module behind it, imports a settings class, or none of them needs torch.
    """
    definition_of(reference)
    user_modules = (module for module in modules_behind([reference]) if module.is_user_code)
    names = {name for module in user_modules for _, name in _source(module.path).imports}
    ours = [name for name in names if name.startswith(f"{PACKAGE.name}.")]
    if any(name.endswith(f".{base.__name__}") or ".settings." in name for name in ours):
        return subclass_named(reference, base)
    needs_torch = any(name.startswith("torch") or name.endswith("Task") for name in names)
    return None if needs_torch else subclass_named(reference, base)


def user_nodes(references: list[str]) -> Iterator[ast.AST]:
    """Read the user's code behind these, since importing it would import torch."""
    files = (module.path for module in modules_behind(references) if module.is_user_code)
    return (node for path in files for node in ast.walk(parse(path)))


def names_read_by(references: list[str]) -> set[str]:
    """Return the names that follow a dot in that code."""
    return {node.attr for node in user_nodes(references) if isinstance(node, ast.Attribute)}
