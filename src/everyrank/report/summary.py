"""Means, deviations and 95% intervals over seeds."""

import math
import statistics
from collections import defaultdict
from itertools import filterfalse

from scipy import stats

from everyrank.report.evidence import Evidence
from everyrank.report.metrics import is_bookkeeping
from everyrank.study.schema import Run
from everyrank.study.sweeps import run_name
from everyrank.utils.storage import Record


def over_seeds(values: list[float]) -> Record:
    if not all(map(math.isfinite, values)):
        return {"n": len(values), "mean": sum(values) / len(values)}
    count, mean = len(values), statistics.fmean(values)
    if count < 2:
        return {"n": count, "mean": mean}
    std = statistics.stdev(values)
    margin = float(stats.t.ppf(0.975, count - 1)) * std / math.sqrt(count)
    return {"n": count, "mean": mean, "std": std, "ci_low": mean - margin, "ci_high": mean + margin}


def _group_of(run: Run) -> Record:
    """Return what a run shares with its other seeds."""
    variant = {} if run.variant is None else {"variant": run.variant}
    return variant | {key: value for key, value in run.swept.items() if key != "seed"}


def _shares(result: Record) -> bool:
    return result["shared_cores"] or result.get("shared_gpus", False)


def scaling(evidence: Evidence) -> dict[str, Record]:
    """For runs that differ in world size alone, compare speed with the one on the fewest ranks."""
    sweeps = defaultdict(list)
    for run, result in evidence.finished:
        if "world_size" in run.swept:
            others = {key: value for key, value in run.swept.items() if key != "world_size"}
            sweeps[run.experiment, run.variant, run_name(others)].append((run, result))
    rows = {}
    for runs in sweeps.values():
        base = min((result for _, result in runs), key=lambda result: result["world_size"])
        for run, result in runs:
            speedup = result["metrics"]["samples_per_s"] / base["metrics"]["samples_per_s"]
            rows[run.label] = {
                "speedup": speedup,
                "efficiency": speedup * base["world_size"] / result["world_size"],
                "shared_hardware": "yes" if _shares(result) or _shares(base) else "no",
            }
    return rows


def summary_rows(evidence: Evidence) -> list[Record]:
    groups: dict[tuple[str, str], Record] = {}
    values, speeds = defaultdict(list), scaling(evidence)
    for run, result in evidence.finished:
        key = (run.experiment, run_name(_group_of(run)))
        groups.setdefault(key, {"experiment": run.experiment} | _group_of(run))
        metrics = result["metrics"] | speeds.get(run.label, {})
        if metrics.pop("shared_hardware", "no") == "yes":
            groups[key]["shared_hardware"] = "yes"
        for metric in filterfalse(is_bookkeeping, metrics):
            values[key, metric].append(metrics[metric])
    return [
        groups[key] | {"metric": metric} | over_seeds(found)
        for (key, metric), found in values.items()
    ]
