"""YAML text to plain data, remembering the line of each key."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from everyrank.utils.errors import BadFile, StudyError
from everyrank.utils.text import TextOpener
from everyrank.utils.validation import KeyPath

_TAG = "tag:yaml.org,2002:"
MOST_VALUES = 100_000
MOST_LEVELS = 50
_CHARACTERS_IN_A_VALUE = 100


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `1e-3` is a number, `010` is ten and `no` is text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}


for _name, _pattern in (
    ("null", r"~|null|Null|NULL|"),
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"[-+]?[0-9]{1,30}"),
    ("float", r"[-+]?(\.[0-9]+|[0-9]{1,30}\.[0-9]*|[0-9]{1,30}(?=[eE]))([eE][-+]?[0-9]{1,3})?"),
    ("merge", r"<<"),
):
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"^(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def _too_deep(place: object) -> StudyError:
    return StudyError(f"{place}: is nested more than {MOST_LEVELS} levels deep. Flatten it.")


def _measure(node: yaml.Node, path: Path, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return a node's values and levels with its aliases written out, without writing them out."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // _CHARACTERS_IN_A_VALUE, 0
    place = f"{path}, line {node.start_mark.line + 1}"
    if known.get(id(node)) == (0, 0):
        raise StudyError(f"{place}: an alias refers to the block it is in. Write it out.")
    if id(node) not in known:
        known[id(node)] = (0, 0)  # Being measured.
        is_block = isinstance(node, yaml.MappingNode)
        parts = itertools.chain.from_iterable(node.value) if is_block else node.value
        sizes = [_measure(part, path, known) for part in parts]
        values = 1 + sum(values for values, _ in sizes)
        levels = 1 + max((levels for _, levels in sizes), default=0)
        if values > MOST_VALUES:
            raise StudyError(
                f"{place}: holds more than {MOST_VALUES:,} values once its aliases are written "
                "out. Nest fewer aliases, or move the data to a file that the task reads."
            )
        if levels > MOST_LEVELS:
            raise _too_deep(place)
        known[id(node)] = (values, levels)
    return known[id(node)]


def _index_keys(node: yaml.Node, path: Path, at: KeyPath, lines: dict[KeyPath, str]) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    for key, value in node.value:
        here, place = (*at, str(key.value)), f"{path}, line {key.start_mark.line + 1}"
        if here in lines:
            raise StudyError(
                f"{place}: the key '{key.value}' is given twice (first in {lines[here]}). "
                "Remove one of them."
            )
        lines[here] = place
        if key.tag != _TAG + "merge":
            key.tag = _TAG + "str"
        _index_keys(value, path, here, lines)


def read_document(path: Path) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """Return a study file's content, and where in the file each key stands."""
    try:
        text = TextOpener().read(path)
    except OSError as error:
        raise StudyError(f"{path}: {error.strerror}. Give the path of a study file.") from error
    except BadFile as error:
        raise StudyError(f"{path}: is not UTF-8 text throughout. Save it as UTF-8.") from error
    lines: dict[KeyPath, str] = {}
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise StudyError(f"{path}: holds no keys. A study starts with 'datasets:'.")
        _measure(root, path, {})
        _index_keys(root, path, (), lines)
        return loader.construct_document(root), lines
    except RecursionError as error:
        raise _too_deep(path) from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\t" in text.split("\n")[line]:
            cause = "has a tab, which YAML does not allow here. Use spaces"
        else:
            cause = f"{error.problem}. Check the indentation, brackets and quotes up to here"
        raise StudyError(f"{path}, line {line + 1}: {cause}.") from error
    except yaml.YAMLError as error:
        raise StudyError(f"{path}: not YAML text ({error}). Save it as UTF-8.") from error
