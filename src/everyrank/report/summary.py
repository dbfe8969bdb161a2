"""Means, deviations and 95% intervals over seeds and folds, and the speed on more ranks."""

from collections import defaultdict
from dataclasses import replace
from itertools import filterfalse

from everyrank.report.groups import Group, groups_of, repeat_of
from everyrank.report.metrics import is_bookkeeping
from everyrank.report.significance import Repeat, spread
from everyrank.report.study_results import StudyResults
from everyrank.study.sweeps import run_name
from everyrank.utils.storage import Record


def _shares(result: Record) -> bool:
    return result["shared_cores"] or result.get("shared_gpus", False)


def scaling(results: StudyResults) -> dict[str, Record]:
    """For runs that differ in world size alone, compare speed with the one on the fewest ranks."""
    sweeps = defaultdict(list)
    for run, result in results.finished:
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


def _rows_of(experiment: str, group: Group, speeds: dict[str, Record]) -> list[Record]:
    variant = {} if group.variant is None else {"variant": group.variant}
    named = {"experiment": experiment} | variant | group.swept
    values: dict[str, dict[Repeat, float]] = defaultdict(dict)
    for run, result in group.finished:
        metrics = result["metrics"] | speeds.get(run.label, {})
        if metrics.pop("shared_hardware", "no") == "yes":
            named["shared_hardware"] = "yes"
        for metric in filterfalse(is_bookkeeping, metrics):
            values[metric][repeat_of(run)] = metrics[metric]
    return [
        named | {"metric": metric} | spread(found, group.test_to_train)
        for metric, found in values.items()
    ]


def _with_each_dataset(group: Group) -> list[Group]:
    """A sweep over datasets gets rows for each of them, and then for their mean."""
    parts: dict[str, Group] = {}
    for run, result in group.finished:
        if dataset := repeat_of(run).dataset:
            swept = {key: value for key, value in run.swept.items() if key not in ("seed", "fold")}
            part = parts.setdefault(dataset, replace(group, swept=swept, finished=[]))
            part.finished.append((run, result))
    return [*parts.values(), group] if len(parts) != 1 else list(parts.values())


def summary_rows(results: StudyResults) -> list[Record]:
    speeds = scaling(results)
    return [
        row
        for experiment in results.study.experiments
        for group in groups_of(results, experiment)
        for part in _with_each_dataset(group)
        for row in _rows_of(experiment, part, speeds)
    ]
