"""A fix in everyrank that changes results, and so outdates the stored ones that it affects."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from everyrank.utils.storage import Record


class Stored(NamedTuple):
    """A dataset or a run that was made before a correction."""

    record: Record
    """Its `dataset.json`, its `result.json`, or its newest checkpoint's. All have `settings`."""
    folder: Path
    """The dataset's folder, or the run's."""
    dataset: Record
    """The `dataset.json` of the data."""


class Correction(NamedTuple):
    name: str
    """Goes into each record that is made from now on, so it must never change."""
    reason: str
    affects: Callable[[Stored], bool]
    """It runs while planning, so it must be quick and import no torch. In doubt it is true."""


def missed(corrections: Iterable[Correction], stored: Stored) -> list[Correction]:
    """Return the corrections that came after something was stored, and would change it."""
    had = stored.record.get("corrections", ())
    return [fix for fix in corrections if fix.name not in had and fix.affects(stored)]
