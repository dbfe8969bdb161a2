"""One experiment's `sweep` to its runs."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from everyrank.settings import merged
from everyrank.storage import digest_of


def combinations(sweep: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*sweep.values()):
        yield dict(zip(sweep, values, strict=True))


def with_values(settings: dict[str, Any], swept: dict[str, Any]) -> dict[str, Any]:
    for dotted, value in swept.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        settings = merged(settings, value)
    return settings


def run_name(swept: dict[str, Any]) -> str:
    """Name a run by its own values alone, so that a longer sweep renames nothing."""
    name = "__".join(f"{key}-{swept[key]}" for key in sorted(swept)) or "default"
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[:100]
    return name if safe == name else f"{safe}-{digest_of(swept)[:8]}"
