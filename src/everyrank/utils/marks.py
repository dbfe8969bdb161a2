"""Marks on settings, which say what a change of each one affects.

A setting without a mark is part of the key of its run or dataset, so changing it makes them anew.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class Mark:
    when: Callable[[Any], bool] = lambda settings: True
    """Whether the mark applies, given the whole experiment or dataset."""


class NotInKey(Mark):
    """It changes neither weights nor scores, or only names something whose content counts."""


class SameBits(Mark):
    """An unfinished run resumes after it has changed. A finished one is trained again."""


class FixedForRun(Mark):
    """It fixes the order of samples or the optimizer's state, so no checkpoint outlasts it."""


@cache
def _marks(block: type[BaseModel]) -> list[tuple[str, Mark]]:
    found = []
    for key, field in block.model_fields.items():
        found += [(key, mark) for mark in field.metadata if isinstance(mark, Mark)]
        if isinstance(field.default, BaseModel):
            found += [(f"{key}.{inner}", mark) for inner, mark in _marks(type(field.default))]
    return found


def marked(settings: BaseModel, kind: type[Mark]) -> set[str]:
    """Return the dotted keys to which a kind of mark applies."""
    marks = _marks(type(settings))
    return {key for key, mark in marks if isinstance(mark, kind) and mark.when(settings)}
