"""YAML text to plain data, remembering the line of each key."""

import re
from pathlib import Path
from typing import Any

import yaml

from everyrank.errors import BadFile, StudyError
from everyrank.problems import KeyPath
from everyrank.text import Texts

_TAG = "tag:yaml.org,2002:"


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
        if value.start_mark.index < key.start_mark.index < value.end_mark.index:
            raise StudyError(f"{place}: '{key.value}' refers to the block it is in. Write it out.")
        lines[here] = place
        if key.tag != _TAG + "merge":
            key.tag = _TAG + "str"
        _index_keys(value, path, here, lines)


def read_document(path: Path) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """Return a study file's content, and where in the file each key stands."""
    try:
        text = Texts().read(path)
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
        _index_keys(root, path, (), lines)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\t" in text.split("\n")[line]:
            cause = "has a tab, which YAML does not allow here. Use spaces"
        else:
            cause = f"{error.problem}. Check the indentation, brackets and quotes up to here"
        raise StudyError(f"{path}, line {line + 1}: {cause}.") from error
    except yaml.YAMLError as error:
        raise StudyError(f"{path}: not YAML text ({error}). Save it as UTF-8.") from error
