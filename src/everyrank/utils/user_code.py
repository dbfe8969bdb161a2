"""References to code: `package.module:name` for everyrank's, and `file.py:name` for a user's."""

import ast
import importlib.util
import pkgutil
import sys
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from everyrank.utils.errors import StudyError, suggest
from everyrank.utils.settings import expand_path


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
    spec = importlib.util.spec_from_file_location(f"everyrank_own_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    # Not through the loader, whose cached bytecode can miss an edit made within a second.
    exec(compile(content, path, "exec"), vars(module))
    return module


def load_reference(reference: str) -> Any:
    """Import what a reference names. Modules beside a user's file become importable."""
    if not is_user_code(reference):
        return pkgutil.resolve_name(reference)
    path, name = split_reference(reference)
    return reduce(getattr, name.split("."), _run_file(path.absolute(), path.read_bytes()))


def parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except OSError as error:
        raise StudyError(f"{path.absolute()}: {error.strerror}. Correct the path") from error
    except SyntaxError as error:
        raise StudyError(f"{path}, line {error.lineno}: {error.msg}") from error


def definition_of(reference: str) -> ast.ClassDef | ast.FunctionDef:
    """Look for the name in a user's file without running it, which would import torch."""
    path, name = split_reference(reference)
    body = parse(path).body
    defined = {n.name: n for n in body if isinstance(n, ast.ClassDef | ast.FunctionDef)}
    if name not in defined:
        raise StudyError(f"{path} does not define {name}; {suggest(name, defined)}")
    return defined[name]


def derives_from(reference: str, base: type) -> bool:
    """Whether a user's class names `base` among its direct bases."""
    bases = getattr(definition_of(reference), "bases", ())
    return base.__name__ in (ast.unparse(node).rpartition(".")[2] for node in bases)
