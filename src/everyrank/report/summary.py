"""Means, deviations and 95% intervals over seeds."""

import math
import statistics
from collections import defaultdict
from functools import cache

from everyrank.checks.evidence import Evidence
from everyrank.storage import Record
from everyrank.study.schema import Run
from everyrank.study.sweeps import run_name


def _t_within(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)), by the finite series for whole degrees of freedom."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total


@cache
def t_quantile(freedom: int) -> float:
    """Return the two-sided 95% quantile of Student's t, which saves depending on SciPy."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_within(middle, freedom) < 0.95 else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def over_seeds(values: list[float]) -> Record:
    count, mean = len(values), statistics.fmean(values)
    if count < 2 or not math.isfinite(mean):
        return {"n": count, "mean": mean}
    std = statistics.stdev(values)
    margin = t_quantile(count - 1) * std / math.sqrt(count)
    return {"n": count, "mean": mean, "std": std, "ci_low": mean - margin, "ci_high": mean + margin}


def group_of(run: Run) -> Record:
    """Return what a run shares with its other seeds."""
    return {key: value for key, value in run.swept.items() if key != "seed"}


def _is_summarised(metric: str) -> bool:
    counts = ("_samples", "_count", "parameters", "steps", "_step", "_ci_low", "_ci_high")
    return not metric.endswith(counts)


def summary_rows(evidence: Evidence) -> list[Record]:
    groups, values = {}, defaultdict(list)
    for run, result in evidence.finished:
        key = (run.experiment, run_name(group_of(run)))
        groups[key] = {"experiment": run.experiment} | group_of(run)
        for metric in filter(_is_summarised, result["metrics"]):
            values[key, metric].append(result["metrics"][metric])
    return [
        groups[key] | {"metric": metric} | over_seeds(found)
        for (key, metric), found in values.items()
    ]
