"""What a task or a dataset kind can put in the report. All text in a panel is shown as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Picture(NamedTuple):
    """An image with its caption."""

    image: Any
    """A matplotlib figure, a PIL image, or a tensor or array of bytes, or of floats from 0 to 1."""
    caption: str = ""


class Clip(NamedTuple):
    """Notes that the page can play."""

    name: str
    notes: list[list[float]]
    """Each note's start and duration in seconds, its MIDI pitch and its velocity."""
    figure: Any


@dataclass(frozen=True)
class Panel:
    """A part of the report: a figure, images, a table of rows, or music."""

    title: str = ""
    figure: Any = None
    """A matplotlib figure, shown beside the curves."""
    pictures: Sequence[Picture] = ()
    rows: Sequence[dict[str, Any]] = ()
    clips: Sequence[Clip] = ()
