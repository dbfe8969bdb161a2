"""One experiment's `variants`, `sweep` and `search` to the names and values of its runs."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from everyrank.study.search import trials_of
from everyrank.utils.settings import flattened, merged
from everyrank.utils.storage import Record, digest_of
from everyrank.utils.validation import KeyPath, Problems

MOST_RUNS = 10_000
BLOCKS = ("sweep", "variants", "search")
"""The keys that make several runs of one experiment."""


@dataclass(frozen=True)
class Variant:
    name: str | None
    """None in an experiment without `variants`."""
    changes: Record
    sweep: dict[str, list[Any]]
    """The experiment's, with the variant's own laid over it."""
    is_plain: bool
    """It changes nothing, so its runs are those of the experiment without `variants`."""
    trials: tuple[Record, ...] = ({},)
    """The values that the experiment's `search` has drawn."""

    @property
    def run_count(self) -> int:
        return len(self.trials) * math.prod(map(len, self.sweep.values()))

    def runs(
        self, experiment: Record | None = None, datasets: Record | None = None
    ) -> Iterator[tuple[str, Record]]:
        """Yield each run's name and swept values, given the study's blocks as they are written."""
        for trial, *values in itertools.product(self.trials, *self.sweep.values()):
            given = trial | dict(zip(self.sweep, values, strict=True))
            folds = _folds_to_run((experiment or {}) | self.changes | given, datasets or {})
            for swept in [given | {"fold": fold} for fold in folds] or [given]:
                parts = [] if self.is_plain else [run_name({"variant": self.name})]
                if swept or self.is_plain:
                    parts.append(run_name(swept))
                yield "__".join(parts), swept


def _folds_to_run(settings: Record, datasets: Record) -> range:
    """There are none if the dataset has none, or if the experiment names one."""
    split = datasets.get(str(settings.get("dataset")), {}).get("split") or {}
    return range(1, int(split.get("folds") or 0) + 1 if settings.get("fold") is None else 1)


def variants_of(experiment: Record, at: KeyPath, problems: Problems) -> list[Variant]:
    """Return the baseline first. A variant that is written wrongly is noted and left out."""
    variants = _without_search(experiment, at, problems)
    if not experiment.get("search"):
        return variants
    trials = trials_of(experiment["search"], (*at, "search"), problems)
    taken = {key for variant in variants for key in (*flattened(variant.changes), *variant.sweep)}
    for key in trials[0] if trials else ():
        if any(_overlap(key, other) for other in (*taken, *BLOCKS)):
            problems.add((*at, "search", key), "the sweep or a variant sets this too. Keep one")
            return []
    return [replace(variant, trials=tuple(trials)) for variant in variants if trials]


def _without_search(experiment: Record, at: KeyPath, problems: Problems) -> list[Variant]:
    sweep, named = experiment.get("sweep") or {}, experiment.get("variants") or {}
    if not _is_a_sweep(sweep, (*at, "sweep"), problems):
        return []
    if not isinstance(named, dict):
        example = "{base: {}, wide: {model.hidden: 64}}"
        problems.add((*at, "variants"), f"give each a name and its changes, as in {example}")
        return []
    if not named:
        return [Variant(None, {}, sweep, is_plain=True)]
    variants = [
        variant
        for name, given in named.items()
        if (variant := _variant(str(name), given, sweep, (*at, "variants", str(name)), problems))
    ]
    plain = [variant for variant in variants if variant.is_plain]
    for twin in plain[1:]:
        complaint = f"changes nothing, like '{plain[0].name}'; give it a change, or remove it"
        problems.add((*at, "variants", str(twin.name)), complaint)
        variants.remove(twin)
    return variants


def _is_a_sweep(sweep: object, at: KeyPath, problems: Problems) -> bool:
    if not (isinstance(sweep, dict) and all(v and isinstance(v, list) for v in sweep.values())):
        problems.add(at, "give each key a list of values, as in {seed: [1, 2]}")
        return False
    if any(str(key).partition(".")[0] == "variants" for key in sweep):
        problems.add(at, "cannot hold variants; write variants: beside sweep:")
        return False
    return True


def _variant(
    name: str, given: object, shared_sweep: Record, at: KeyPath, problems: Problems
) -> Variant | None:
    given = {} if given is None else given
    if not name.strip():
        problems.add(at, "a variant needs a name")
        return None
    if not isinstance(given, dict):
        problems.add(at, f"should hold changes, as in {{optimizer.lr: 0.01}}, not {given!r}")
        return None
    changes = {str(key): value for key, value in given.items()}
    own_sweep = changes.pop("sweep", None) or {}
    if not _is_a_sweep(own_sweep, (*at, "sweep"), problems):
        return None
    sweep = shared_sweep | own_sweep
    swept = {key for path, values in sweep.items() for v in values for key in flattened({path: v})}
    for key in flattened(changes):
        if key.partition(".")[0] in BLOCKS:
            problems.add(at, f"cannot set {key}; a variant takes settings, and a sweep: block")
            return None
        if any(_overlap(key, other) for other in swept):
            problems.add(
                at,
                f"sets {key}, which the sweep would overwrite. Remove one of the two, or give "
                f"the variant its own values, as in sweep: {{{key}: [...]}}",
            )
            return None
    return Variant(name, changes, sweep, is_plain=not (changes or own_sweep))


def _overlap(key: str, other: str) -> bool:
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def with_values(settings: Record, values: Record) -> Record:
    for path, value in values.items():
        if path == "dataset":  # A mixture is replaced whole; `dataset.web` changes one share.
            settings = settings | {path: None}
        for key in reversed(path.split(".")):
            value = {key: value}
        settings = merged(settings, value)
    return settings


def run_name(swept: Record) -> str:
    """Name a run by its own values alone, so that a longer sweep renames nothing."""
    name = "__".join(f"{key}-{swept[key]}" for key in sorted(swept)) or "default"
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[:100]
    return name if safe == name else f"{safe}-{digest_of(swept)[:8]}"
