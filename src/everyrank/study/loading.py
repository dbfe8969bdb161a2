"""Study files to a validated `Study`."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from everyrank.problems import KeyPath, Problems
from everyrank.settings import merged
from everyrank.sources.registry import kind_named
from everyrank.sources.settings import DatasetKind
from everyrank.study import sweeps
from everyrank.study.document import read_document
from everyrank.study.layout import Layout
from everyrank.study.references import check_references
from everyrank.study.schema import Run, Study, TopLevel
from everyrank.tasks.registry import task_named
from everyrank.tasks.settings import Experiment

# Names become folders and Snakemake targets.
_NAME = re.compile(r"\w[\w.-]{0,99}")
_TAKEN = re.compile(r"all|report|verify|(download|shard|audit|train)_.*")


def load_study(*files: str | Path, overrides: dict[str, Any] | None = None) -> Study:
    """Read study files, later ones laid over earlier ones, and refuse a study that cannot run.

    Relative paths in a study start at the working directory, as in Snakemake.
    """
    document: dict[str, Any] = {}
    lines: dict[KeyPath, str] = {}
    paths = tuple(map(Path, files))
    for path in paths:
        content, places = read_document(path)
        document, lines = merged(document, content), lines | places
    document = merged(document, overrides or {})
    problems = Problems(", ".join(map(str, paths)) or "the study", lines)

    top = problems.validate(TopLevel, document, ())
    problems.raise_any()
    assert top is not None
    layout = Layout(top.results)
    _check_names(top, problems)
    datasets = {
        name: dataset
        for name, given in top.datasets.items()
        if (dataset := _dataset(name, given, problems))
    }
    inherited = {"device": top.device, "resources": top.resources.model_dump()}
    experiments = {
        name: _runs(name, merged(inherited, given), layout, problems)
        for name, given in (top.experiments or {}).items()
    }
    problems.raise_any()
    study = Study(document, paths, layout, top.resources, datasets, experiments)
    _check_rule_names(study, problems)
    check_references(study, problems)
    problems.raise_any()
    return study


def _check_names(top: TopLevel, problems: Problems) -> None:
    if not top.datasets:
        problems.add(("datasets",), "is empty; add a dataset")
    for section, names in (("datasets", top.datasets), ("experiments", top.experiments or {})):
        for name in names:
            if not _NAME.fullmatch(name):
                problems.add((section, name), "a name takes letters, digits, '_', '-' and '.'")
            elif section == "experiments" and _TAKEN.fullmatch(name):
                problems.add((section, name), "the pipeline's own rules use this name; rename it")


def _check_rule_names(study: Study, problems: Problems) -> None:
    rules = {f"{job}_{run.experiment}" for run in study.runs for job in run.settings.follow_ups()}
    for name in rules & study.experiments.keys():
        problems.add(("experiments", name), "the pipeline's own rules use this name; rename it")


def _dataset(name: str, given: dict[str, Any], problems: Problems) -> DatasetKind | None:
    at, kind = ("datasets", name), given.get("kind")
    with problems.noting((*at, "kind")):
        return problems.validate(DatasetKind if kind is None else kind_named(str(kind)), given, at)
    return None


def _runs(name: str, given: dict[str, Any], layout: Layout, problems: Problems) -> dict[str, Run]:
    at, sweep = ("experiments", name), given.pop("sweep", None) or {}
    if not (isinstance(sweep, dict) and all(v and isinstance(v, list) for v in sweep.values())):
        problems.add((*at, "sweep"), "give each key a list of values, as in {seed: [1, 2]}")
        return {}
    runs: dict[str, Run] = {}
    named = cache(task_named)
    for swept in sweeps.combinations(sweep):
        values, run = sweeps.with_values(given, swept), sweeps.run_name(swept)
        if run in runs:
            problems.add((*at, "sweep"), f"{run} comes up twice; remove the repeated value")
            continue
        with problems.noting((*at, "task")):
            schema = Experiment if values.get("task") is None else named(str(values["task"]))
            if settings := problems.validate(schema, values, at):
                runs[run] = Run(name, run, settings, swept, layout.run(name, run))
    return runs
