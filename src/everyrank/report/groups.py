"""Runs that differ only in seed, fold or dataset, and the choice among a variant's settings."""

import json
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from everyrank.report import metrics
from everyrank.report.significance import FEWEST_SEEDS, Observations, Repeat, paired, spread
from everyrank.report.study_results import StudyResults
from everyrank.study.schema import Run
from everyrank.study.sweeps import run_name
from everyrank.utils.storage import Record

_ENDS = ("low", "high")


def as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def settings_text(values: Record) -> str:
    return ", ".join(f"{key}={as_written(value)}" for key, value in values.items())


def _of_any_weights(metric: str) -> str:
    return metric.removeprefix("best_").removeprefix("ema_")


def settings_of(run: Run) -> Record:
    """Return the swept values, without those that are averaged over and never chosen among."""
    averaged = {*Repeat._fields} - ({"dataset"} if run.settings.is_mixture else set())
    return {key: value for key, value in run.swept.items() if key not in averaged}


def repeat_of(run: Run) -> Repeat:
    is_swept = "dataset" in run.swept and not run.settings.is_mixture
    dataset = as_written(run.swept["dataset"]) if is_swept else None
    return Repeat(run.settings.seed, run.settings.fold, dataset)


def _test_to_train(results: StudyResults, run: Run) -> float:
    name = str(run.settings.dataset)
    if (dataset := results.study.datasets.get(name)) is None:
        return 0
    stored = {} if dataset.split.folds else results.datasets.get(name, {})
    sizes = stored.get("splits", dataset.split.shares)
    tested = sizes.get("test") or sizes.get("validation", 0)
    return tested / (sum(sizes.values()) - tested)


@dataclass
class Group:
    variant: str | None
    swept: Record
    """Without the seed, the fold and the dataset."""
    runs: list[Run] = field(default_factory=list)
    finished: list[tuple[Run, Record]] = field(default_factory=list)
    test_to_train: float = 0
    """A run's test samples for each of its others, on average."""

    @property
    def label(self) -> str:
        return ": ".join(filter(None, [self.variant, settings_text(self.swept)]))

    @property
    def repeats(self) -> str:
        """Say what its runs differ in, as in `folds and seeds`."""
        values = zip(Repeat._fields, zip(*map(repeat_of, self.runs), strict=True), strict=True)
        return " and ".join(f"{key}s" for key, own in values if len(set(own)) > 1) or "seeds"

    def values(self, metric: str) -> dict[Repeat, float]:
        found = {repeat_of(run): result["metrics"].get(metric) for run, result in self.finished}
        return {repeat: value for repeat, value in found.items() if value is not None}

    def spread(self, metric: str) -> Record:
        values = self.values(metric)
        return spread(values, self.test_to_train) if values else {}

    def interval(self, metric: str) -> tuple[float, float] | None:
        """Return the mean's 95% interval, or that of the bootstrap if there is one run."""
        if len(self.finished) == 1:
            low, high = (self.finished[0][1]["metrics"].get(f"{metric}_ci_{end}") for end in _ENDS)
        elif len(Observations.of(self.values(metric), 0).values) >= FEWEST_SEEDS:
            low, high = (self.spread(metric).get(f"ci_{end}") for end in _ENDS)
        else:
            return None
        return None if low is None or high is None else (low, high)

    def compared_with(self, other: "Group", metric: str) -> Record:
        test_to_train = max(self.test_to_train, other.test_to_train)
        return paired(self.values(metric), other.values(metric), test_to_train)

    def direction(self, metric: str) -> int:
        """`best_is` can say it for a metric whose name does not."""
        settings = self.runs[0].settings
        is_named = _of_any_weights(metric) == _of_any_weights(settings.best_by or "")
        return settings.best_direction if is_named else metrics.direction(metric)

    def score(self, metric: str) -> float:
        """The mean over its runs, signed so that higher is better. A diverged group comes last."""
        values = list(self.values(metric).values())
        if not values or not all(map(math.isfinite, values)):
            return -math.inf
        return statistics.fmean(values) * self.direction(metric)


def groups_of(results: StudyResults, experiment: str) -> list[Group]:
    groups: dict[tuple[str | None, str], Group] = {}
    for run in results.study.runs_of(experiment):
        swept = settings_of(run)
        group = groups.setdefault((run.variant, run_name(swept)), Group(run.variant, swept))
        group.runs.append(run)
        if result := results.runs.get(run.label):
            group.finished.append((run, result))
    for group in groups.values():
        group.test_to_train = statistics.fmean(_test_to_train(results, run) for run in group.runs)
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


def named_by_experiment(groups: list[Group]) -> str | None:
    """Return the metric that `best_by` names, at the best step, as those weights are the choice."""
    named = {run.settings.best_by for group in groups for run in group.runs}
    if len(named) != 1 or None in named:
        return None
    wanted = str(named.pop())
    choices = (f"best_{_of_any_weights(wanted)}", wanted)
    return next((name for name in choices if all(g.values(name) for g in groups)), None)


def metric_to_choose_by(groups: list[Group]) -> str | None:
    return named_by_experiment(groups) or metrics.to_choose_by(scores_of(groups), "validation")


def choose(groups: list[Group]) -> Choice:
    # A group with fewer finished runs could win by luck, or because its bad ones crashed.
    most = max(len(group.finished) for group in groups)
    ready = [group for group in groups if len(group.finished) == most]
    metric = metric_to_choose_by(ready)
    if metric is None or len(ready) == 1:
        return Choice(ready[0], groups, None)
    # Runs that differ in world size alone have one result, so nothing is chosen among them.
    scores = [group.score(metric) for group in ready]
    best = ready[scores.index(max(scores))]
    return Choice(best, groups, metric if len(set(scores)) > 1 else None)
