"""Runs that differ in their seed alone, and the choice among a variant's swept settings."""

import json
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from everyrank.report import metrics
from everyrank.report.evidence import Evidence
from everyrank.study.schema import Run
from everyrank.study.sweeps import run_name
from everyrank.utils.storage import Record


def as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def settings_text(values: Record) -> str:
    return ", ".join(f"{key}={as_written(value)}" for key, value in values.items())


def _of_any_weights(metric: str) -> str:
    return metric.removeprefix("best_").removeprefix("ema_")


@dataclass
class Group:
    variant: str | None
    swept: Record
    """Without the seed."""
    runs: list[Run] = field(default_factory=list)
    finished: list[tuple[Run, Record]] = field(default_factory=list)

    @property
    def label(self) -> str:
        return ": ".join(filter(None, [self.variant, settings_text(self.swept)]))

    def by_seed(self, metric: str) -> dict[int, float]:
        found = {run.settings.seed: result["metrics"].get(metric) for run, result in self.finished}
        return {seed: value for seed, value in found.items() if value is not None}

    def direction(self, metric: str) -> int:
        """`best_is` can say it for a metric whose name does not."""
        settings = self.runs[0].settings
        is_named = _of_any_weights(metric) == _of_any_weights(settings.best_by or "")
        return settings.best_direction if is_named else metrics.direction(metric)

    def score(self, metric: str) -> float:
        """The mean over seeds, signed so that higher is better. A diverged group comes last."""
        values = list(self.by_seed(metric).values())
        if not values or not all(map(math.isfinite, values)):
            return -math.inf
        return statistics.fmean(values) * self.direction(metric)


def groups_of(evidence: Evidence, experiment: str) -> list[Group]:
    groups: dict[tuple[str | None, str], Group] = {}
    for run in evidence.study.runs_of(experiment):
        swept = {key: value for key, value in run.swept.items() if key != "seed"}
        group = groups.setdefault((run.variant, run_name(swept)), Group(run.variant, swept))
        group.runs.append(run)
        if result := evidence.results.get(run.label):
            group.finished.append((run, result))
    return list(groups.values())


def scores_of(groups: list[Group]) -> list[str]:
    """Return the names of the scores that any finished run has."""
    results = (result for group in groups for _, result in group.finished)
    found = (item for result in results for item in result["metrics"].items())
    numbers = dict.fromkeys(name for name, value in found if isinstance(value, int | float))
    return list(filter(metrics.is_score, numbers))


@dataclass(frozen=True)
class Choice:
    """The group that stands for a variant."""

    group: Group
    among: list[Group]
    by: str | None
    """The metric that decided, if there was anything to decide."""

    @property
    def name(self) -> str:
        return str(self.group.variant)

    @property
    def is_on_test(self) -> bool:
        return bool(self.by and _of_any_weights(self.by).startswith("test_"))


def named_by_experiment(groups: list[Group]) -> str | None:
    """Return the metric that `best_by` names, at the best step, as those weights are the choice."""
    named = {run.settings.best_by for group in groups for run in group.runs}
    if len(named) != 1 or None in named:
        return None
    wanted = str(named.pop())
    choices = (f"best_{_of_any_weights(wanted)}", wanted)
    return next((name for name in choices if all(g.by_seed(name) for g in groups)), None)


def choose(groups: list[Group]) -> Choice:
    # A group with fewer finished seeds could win by luck, or because its bad seeds crashed.
    most = max(len(group.finished) for group in groups)
    ready = [group for group in groups if len(group.finished) == most]
    names = scores_of(ready)
    choices = (metrics.to_choose_by(names, split) for split in ("validation", "test", "train"))
    metric = named_by_experiment(ready) or next(filter(None, choices), None)
    if metric is None or len(ready) == 1:
        return Choice(ready[0], groups, None)
    # Runs that differ in world size alone have one result, so nothing is chosen among them.
    scores = [group.score(metric) for group in ready]
    best = ready[scores.index(max(scores))]
    return Choice(best, groups, metric if len(set(scores)) > 1 else None)
