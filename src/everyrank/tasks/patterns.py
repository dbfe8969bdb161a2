"""Chooses weights by patterns of their names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from everyrank.utils.errors import StudyError

_NAMES_SHOWN = 12


def matching(model: nn.Module, patterns: Iterable[str], key: str) -> set[str]:
    """Return the names that match. A tied weight matches under all of its names or none."""
    named = dict(model.named_parameters(remove_duplicate=False))
    chosen = set()
    for pattern in patterns:
        found = {id(weight) for name, weight in named.items() if fnmatchcase(name, pattern)}
        if not found:
            raise StudyError(
                f"{key}: '{pattern}' matches no weight. A pattern covers a whole name, and * "
                f"stands for any text. The names are {_some(list(named))}."
            )
        chosen |= found
    return {name for name, weight in named.items() if id(weight) in chosen}


def _some(names: Sequence[str]) -> str:
    if len(names) <= _NAMES_SHOWN:
        return ", ".join(names)
    return ", ".join([*names[: _NAMES_SHOWN // 2], "...", *names[-_NAMES_SHOWN // 2 :]])
