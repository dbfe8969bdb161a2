"""Study files to a validated `Study`."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from everyrank.data.sources.registry import kind_named
from everyrank.data.sources.settings import DatasetKind, with_secrets_hidden
from everyrank.study import sweeps
from everyrank.study.choosing import with_choices
from everyrank.study.document import read_document
from everyrank.study.layout import Layout
from everyrank.study.references import check_references
from everyrank.study.schema import Run, Study, TopLevel
from everyrank.tasks.registry import task_named
from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import StudyError
from everyrank.utils.settings import merged
from everyrank.utils.storage import Record
from everyrank.utils.validation import KeyPath, Problems

# Names become folders and Snakemake targets.
_NAME = re.compile(r"\w[\w.-]{0,99}")
OWN_RULES = re.compile(
    r"all|report|verify|whole_study|publish_results|link_weights|link_shards"
    r"|(download|shard|audit|train)_.*"
)


def load_study(
    *files: str | Path,
    overrides: dict[str, Any] | None = None,
    will_be_made: Callable[[Path], bool] = lambda _: False,
) -> Study:
    """Read study files, later ones laid over earlier ones, and refuse a study that cannot run.

    Relative paths in a study start at the working directory, as in Snakemake. A source that
    does not exist is refused, unless it `will_be_made`.
    """
    document: dict[str, Any] = {}
    lines: dict[KeyPath, str] = {}
    paths = tuple(map(Path, files))
    for path in paths:
        content, places = read_document(path)
        document, lines = merged(document, content), lines | places
    _check_results_override(overrides or {})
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
    written = top.experiments or {}
    variants = {
        name: sweeps.variants_of(given, ("experiments", name), problems)
        for name, given in written.items()
    }
    counts = {name: sum(v.run_count for v in found) for name, found in variants.items()}
    _refuse_too_many_runs(counts, problems)  # Before making any: a few lines can ask for millions.
    valid = {name: top.datasets[name] for name in datasets}
    experiments = {
        name: _runs(name, merged(inherited, given), variants[name], valid, layout, problems)
        for name, given in written.items()
    }
    problems.raise_any()
    _refuse_too_many_runs({name: len(runs) for name, runs in experiments.items()}, problems)
    document |= {"datasets": {name: with_secrets_hidden(given) for name, given in valid.items()}}
    study = with_choices(Study(document, paths, layout, top.resources, datasets, experiments))
    _check_rule_names(study, problems)
    check_references(study, problems, will_be_made)
    problems.raise_any()
    return study


def load_started(*files: str | Path, overrides: dict[str, Any] | None = None) -> Study:
    """Load a study whose pipeline may be running, with a source that a rule has yet to make."""
    return load_study(*files, overrides=overrides, will_be_made=lambda _: True)


def _check_results_override(overrides: dict[str, Any]) -> None:
    results = overrides.get("results", "")
    if not isinstance(results, str | PurePath):
        raise StudyError(
            f"results: arrived as {results!r}, which is not a path. Snakemake reads a value such "
            "as 2025_01_02 as a number, even in quotes. Start it with ./ as in: "
            "--config results=./2025_01_02"
        )


def _refuse_too_many_runs(counts: dict[str, int], problems: Problems) -> None:
    if (total := sum(counts.values())) > sweeps.MOST_RUNS:
        largest = max(counts, key=counts.__getitem__)
        problems.add(
            ("experiments", largest, "sweep"),
            f"makes {counts[largest]:,} of the study's {total:,} runs, and the limit is "
            f"{sweeps.MOST_RUNS:,}. Sweep fewer values, or split the study",
        )
        problems.raise_any()


def _check_names(top: TopLevel, problems: Problems) -> None:
    if not top.datasets:
        problems.add(("datasets",), "is empty; add a dataset")
    for section, names in (("datasets", top.datasets), ("experiments", top.experiments or {})):
        for name in names:
            if not _NAME.fullmatch(name):
                problems.add((section, name), "a name takes letters, digits, '_', '-' and '.'")
            elif section == "experiments" and OWN_RULES.fullmatch(name):
                problems.add((section, name), "the pipeline's own rules use this name; rename it")


def _check_rule_names(study: Study, problems: Problems) -> None:
    rules = {f"{job}_{run.experiment}" for run in study.runs for job in run.settings.follow_ups()}
    rules |= {f"also_test_{run.experiment}" for run in study.runs if run.settings.also_test_on}
    rules |= {f"tokenize_{name}" for name, kind in study.datasets.items() if kind.kind == "text"}
    for name in rules & study.experiments.keys():
        problems.add(("experiments", name), "the pipeline's own rules use this name; rename it")


def _dataset(name: str, given: dict[str, Any], problems: Problems) -> DatasetKind | None:
    at, kind = ("datasets", name), given.get("kind")
    with problems.noting((*at, "kind")):
        return problems.validate(DatasetKind if kind is None else kind_named(str(kind)), given, at)
    return None


def _runs(
    name: str,
    given: dict[str, Any],
    variants: list[sweeps.Variant],
    datasets: Record,
    layout: Layout,
    problems: Problems,
) -> dict[str, Run]:
    at = ("experiments", name)
    shared = {key: value for key, value in given.items() if key not in sweeps.BLOCKS}
    runs: dict[str, Run] = {}
    named = cache(task_named)
    for variant in variants:
        changed = sweeps.with_values(shared, variant.changes)
        for run, swept in variant.runs(given, datasets):
            with problems.in_variant(variant.name), problems.noting((*at, "task")):
                if run in runs:
                    problems.add((*at, "sweep"), f"{run} comes up twice; remove the repeated value")
                    continue
                values = sweeps.with_values(changed, swept)
                schema = Experiment if values.get("task") is None else named(str(values["task"]))
                if settings := problems.validate(schema, values, at):
                    folder, searched = layout.run(name, run), tuple(variant.trials[0])
                    runs[run] = Run(name, run, settings, swept, folder, variant.name, searched)
    return runs
