"""YAML text to plain data, remembering the line of each key."""

import itertools
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, ScalarNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from everyrank.utils.errors import BadFile, StudyError
from everyrank.utils.text import TextOpener
from everyrank.utils.validation import KeyPath

_TAG = "tag:yaml.org,2002:"
MOST_VALUES = 100_000
MOST_LEVELS = 50
_CHARACTERS_IN_A_VALUE = 100
Places = dict[KeyPath, str]


class _Constructor(SafeConstructor):
    """Settings are stored as JSON, so a date stays text."""


for _name in ("timestamp", "value"):
    _Constructor.add_constructor(_TAG + _name, SafeConstructor.construct_yaml_str)


def _too_deep(place: object) -> StudyError:
    return StudyError(f"{place}: is nested more than {MOST_LEVELS} levels deep. Flatten it.")


def _measure(node: Node, path: object, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return a node's values and levels with its aliases written out, without writing them out."""
    if isinstance(node, ScalarNode):
        return 1 + len(node.value) // _CHARACTERS_IN_A_VALUE, 0
    place = f"{path}, line {node.start_mark.line + 1}"
    if known.get(id(node)) == (0, 0):
        raise StudyError(f"{place}: an alias refers to the block it is in. Write it out.")
    if id(node) not in known:
        known[id(node)] = (0, 0)  # Being measured.
        is_block = isinstance(node, MappingNode)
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


def _index_keys(node: Node, path: object, at: KeyPath, lines: Places) -> None:
    if not isinstance(node, MappingNode):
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


def _parse(text: str, path: object) -> tuple[Any, Places]:
    """YAML 1.2: `1e-3` is a number, `010` is ten and `no` is text."""
    yaml, lines = YAML(typ="safe", pure=True), Places()
    try:
        if (root := yaml.compose(text)) is None:
            return None, lines
        _measure(root, path, {})
        _index_keys(root, path, (), lines)
        return _Constructor(loader=yaml).construct_document(root), lines
    except RecursionError as error:
        raise _too_deep(path) from error
    except MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\t" in text.split("\n")[line]:
            cause = "has a tab, which YAML does not allow here. Use spaces"
        else:
            cause = f"{error.problem}. Check the indentation, brackets and quotes up to here"
        raise StudyError(f"{path}, line {line + 1}: {cause}.") from error
    except (YAMLError, ValueError) as error:
        raise StudyError(f"{path}: is not YAML ({error}). Correct or quote that value.") from error


def parse_value(text: str) -> Any:
    """Read one value, as of `--set`, exactly as a study file would. Raise StudyError."""
    return text if text == "," else _parse(text, f"'{text}'")[0]


def read_document(path: Path) -> tuple[dict[str, Any], Places]:
    """Return a study file's content, and where in the file each key stands."""
    if not path.exists() or path.is_dir():
        raise StudyError(f"{path}: No such file. Give the path of a study file.")
    try:
        content, lines = _parse(TextOpener().read(path), path)
    except BadFile as error:
        raise StudyError(f"{str(error).partition('. Save')[0]}. Save it as UTF-8.") from error
    if not isinstance(content, dict):
        raise StudyError(f"{path}: holds no keys. A study starts with 'datasets:'.")
    return content, lines
