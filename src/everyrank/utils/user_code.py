"""References to code: `package.module:name` for everyrank's, and `file.py:name` for a user's."""

import ast
import importlib.util
import pkgutil
import sys
from functools import cache, reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from everyrank.utils.errors import StudyError, describe, suggest
from everyrank.utils.installation import is_users_file
from everyrank.utils.settings import expand_path

T = TypeVar("T")
_PREFIX = "everyrank_own_"
_imported_as: dict[Path, bytes] = {}
"""What each of a user's modules held when a file of theirs imported it."""


def is_user_code(reference: object) -> bool:
    return ".py:" in str(reference)


def split_reference(reference: str) -> tuple[Path, str]:
    """Return the two halves of `file.py:name`."""
    file, _, name = reference.rpartition(":")
    return expand_path(file), name


def beside(anchor: str, reference: str) -> str:
    """Let a file that a user's settings class names start at the folder of that class."""
    if is_user_code(anchor) and is_user_code(reference):
        path, name = split_reference(reference)
        return f"{split_reference(anchor)[0].parent / path}:{name}"
    return reference


@cache
def _run_file(path: Path, content: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_PREFIX + path.stem, path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    before = set(sys.modules)
    # Not through the loader, whose cached bytecode can miss an edit made within a second.
    exec(compile(content, path, "exec"), vars(module))
    for file in _users_files(set(sys.modules) - before).values():
        _imported_as[file] = file.read_bytes()
    return module


def _users_files(names: set[str]) -> dict[str, Path]:
    """Return the source file of each of these imported modules that is a user's."""
    files = {}
    for name in names:
        if type(module := sys.modules.get(name)) is ModuleType and _is_a_users(module):
            file = Path(vars(module).get("__file__") or "")
            if file.suffix == ".py" and file.is_file():
                files[name] = file.resolve()
    return files


def forget_if_edited(files: set[Path]) -> None:
    """Have these modules imported anew, unless all are known to be as they are on the disk."""
    names = {
        name for name in list(sys.modules) if name != "__main__" and not name.startswith(_PREFIX)
    }
    helpers = {name: file for name, file in _users_files(names).items() if file in files}
    if any(_imported_as.get(file) != file.read_bytes() for file in helpers.values()):
        _run_file.cache_clear()
        for name in helpers:
            del sys.modules[name]


def _is_a_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "")
    return is_users_file(str(file))


def _forget(package: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


def _import_from(folder: Path) -> None:
    """Make the modules in a folder importable, in place of another folder's of the same names."""
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    for name in {path.name.removesuffix(".py") for path in folder.iterdir()} & sys.modules.keys():
        module = sys.modules[name]
        if name != "__main__" and _is_a_users(module):
            here = PathFinder.find_spec(name, sys.path)
            homes = [
                spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
                for spec in (here, module.__spec__)
            ]
            if homes[0] and Path(homes[0]).resolve() != Path(homes[1] or "").resolve():
                _forget(name)


def load_reference(reference: str) -> Any:
    """Import what a reference names. Modules beside a user's file become importable."""
    if not is_user_code(reference):
        return pkgutil.resolve_name(reference)
    path, name = split_reference(reference)
    _import_from(path.absolute().parent)
    return reduce(getattr, name.split("."), _run_file(path.absolute(), path.read_bytes()))


def parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except OSError as error:
        raise StudyError(f"{path.absolute()}: {error.strerror}. Correct the path") from error
    except SyntaxError as error:
        raise StudyError(f"{path}, line {error.lineno}: {error.msg}") from error


def _names_bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        return [statement.name]
    if isinstance(statement, ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    if isinstance(statement, ast.Assign):
        return [target.id for target in statement.targets if isinstance(target, ast.Name)]
    return []


def definition_of(reference: str) -> ast.stmt:
    """Look for the name in a user's file without running it, which would import torch."""
    path, name = split_reference(reference)
    defined = {bound: node for node in parse(path).body for bound in _names_bound_by(node)}
    if name not in defined:
        raise StudyError(f"{path} does not define {name}; {suggest(name, defined)}")
    return defined[name]


def subclass_named(reference: str, base: type[T]) -> type[T] | None:
    """Import a user's class, and return it if it derives from `base`."""
    before = set(sys.modules)
    try:
        found = load_reference(reference)
    except Exception as error:
        raise StudyError(f"{reference}: cannot be imported ({describe(error)})") from error
    if isinstance(found, type) and issubclass(found, base):
        return found
    # A job imports it again, after seeding the generators that the modules may draw from.
    _run_file.cache_clear()
    for name in set(sys.modules) - before:
        if _is_a_users(sys.modules[name]):
            del sys.modules[name]
    return None
