"""What the page shows of one experiment: its answer, curves, runs and details."""

import math
import time

import pandas as pd

from everyrank.report import conclusions, metrics, plots, previews
from everyrank.report.comparison import Comparison
from everyrank.report.groups import Group, groups_of, named_by_experiment, scores_of, settings_text
from everyrank.report.methods import command_to_reproduce, methods
from everyrank.report.predictions import prediction_panels
from everyrank.report.scoreboard import count_heading, heading, note_on_bold, scoreboard
from everyrank.report.study_results import StudyResults
from everyrank.report.table_files import Tables, cell_text
from everyrank.tasks.finished import FinishedRun
from everyrank.utils.storage import Record

_NOT_CURVES = ("experiment", "run", "group", "step", "epoch", "rows", "count", "lr")
_MOST_NAMED = 6
_MOST_PAIRS = 3
_RUN_HEADINGS = {"world_size": "ranks", "samples_per_s": "samples/s", "shared_gpus": "shared GPUs"}


def _paired_scores(groups: list[Group]) -> list[str]:
    """Return the first few held-out scores, each on validation and then on test.

    The same on further test sets follow, and then those of the best and the averaged weights.
    """
    scores, runs = scores_of(groups), [run for group in groups for run in group.runs]
    datasets = dict.fromkeys(name for run in runs for name in run.settings.scored_by_name)
    further = [name for dataset in datasets for name in metrics.of_split(scores, f"test_{dataset}")]
    held_out = metrics.of_split(scores, "test") + metrics.of_split(scores, "validation")
    held_out = [name for name in held_out if name not in further]
    kinds = list(dict.fromkeys(name.partition("_")[2] for name in held_out))[:_MOST_PAIRS]
    kinds = list(dict.fromkeys([*kinds, *(name for run in runs for name in run.settings.metrics)]))
    wanted = (f"{split}_{kind}" for kind in kinds for split in ("validation", "test"))
    final = [name for name in wanted if name in scores]
    on_test = metrics.of_split(final, "test") or final
    further = [name for name in further if name.endswith(tuple(kinds) or "")]
    return [*final, *dict.fromkeys(further), *metrics.of_other_weights(scores, on_test)]


def _baselines(group: Group, scores: list[str]) -> list[str]:
    """Return the trivial predictor's row, or nothing if it has none of the scores."""
    cells = scoreboard([group], list(map(metrics.baseline_of, scores)), False)[0].cells
    texts = [cells[metrics.baseline_of(name)].mean for name in scores]
    return texts if any(texts) else []


def _board(groups: list[Group], comparison: Comparison | None) -> Record:
    if comparison:
        groups, scores = [c.group for c in comparison.choices], metrics.headline(comparison.scores)
    else:  # No best is marked: that would be choosing a swept setting on test.
        scores = _paired_scores(groups) or metrics.headline(scores_of(groups))
    rows = scoreboard(groups, scores, marks_best=bool(comparison))
    return {
        "count_heading": count_heading(groups),
        "note_on_bold": note_on_bold(rows) if comparison and scores else "",
        "has_intervals": any(c.interval and not c.std for row in rows for c in row.cells.values()),
        "headings": list(map(heading, scores)),
        "rows": [
            {"variant": row.group.variant, "settings": settings_text(row.group.swept)}
            | {"seeds": len(row.group.finished), "cells": list(row.cells.values())}
            for row in rows
        ],
        "baselines": _baselines(groups[0], scores),
        "positive_class": next((r.get("positive_class") for _, r in groups[0].finished), None),
        "has_settings": any(group.swept for group in groups),
        "chosen_by": sorted({c.by for c in comparison.choices if c.by}) if comparison else [],
    }


def _coloured(groups: list[Group], comparison: Comparison | None) -> dict[str, Group]:
    """Return the groups that the curves tell apart, by their names in the legend."""
    if comparison:
        return {choice.name: choice.group for choice in comparison.choices}
    names = scores_of(groups)
    named = named_by_experiment([group for group in groups if group.finished])
    on_validation = named if "validation_" in str(named) else None
    metric = on_validation or metrics.to_choose_by(names, "validation") or "train_loss"
    best = sorted(groups, key=lambda group: -group.score(metric))[:_MOST_NAMED]
    return {group.label: group for group in groups if any(group is other for other in best)}


def _curves(own: Tables, coloured: dict[str, Group], grey: list[Group]) -> Record:
    labelled = {group.label: group for group in grey} | coloured
    # A mean that lost its unfinished runs half-way would jump there.
    group_of = {
        run.name: label
        for label, group in labelled.items()
        for run in [run for run, _ in group.finished] or group.runs
    }
    figures = {}
    for table in ("steps", "evaluations"):
        frame = own[table].assign(group=own[table]["run"].map(group_of))
        frame = frame.dropna(subset="group").dropna(axis="columns", how="all")
        for column in frame.select_dtypes("number"):
            is_doubled = column.endswith("_perplexity")
            if not (column in _NOT_CURVES or metrics.is_bookkeeping(column) or is_doubled):
                figures[column] = plots.curves(frame, column, list(coloured))
    return figures


def _scored_once(evaluations: pd.DataFrame, names: list[str]) -> list[str]:
    """The curve of such a score would be one dot."""
    known = (name for name in names if name in evaluations)
    return [name for name in known if evaluations.dropna(subset=name)["step"].nunique() == 1]


def _score_table(groups: dict[str, Group], scores: list[str]) -> pd.DataFrame:
    rows = scoreboard(list(groups.values()), scores, marks_best=False)
    columns = [list(map(heading, scores)), *([c.text for c in row.cells.values()] for row in rows)]
    return pd.DataFrame(zip(*columns, strict=True), columns=["score", *groups])


def _leading_curves(names: list[str]) -> list[str]:
    held_out = metrics.of_split(names, "validation") or metrics.of_split(names, "test")
    training = "reward" if "reward" in names else "loss"
    return [name for name in (training, *held_out[:2]) if name in names]


def _runs(runs: pd.DataFrame, scores: list[str]) -> Record:
    """Keep the table narrow: what all runs share is said once, above it."""
    runs = runs.dropna(axis="columns", how="all")
    sharable = [key for key in ("strategy", "steps", "parameters") if key in runs]
    shared = [key for key in sharable if runs[key].nunique() == 1]
    wanted = ["run", "variant", "status", "steps_done", "world_size"]
    wanted += [key for key in sharable if key not in shared]
    wanted += ["train_loss", "initial_test_accuracy", *scores, "samples_per_s"]
    if "stopped_early" in runs and runs["stopped_early"].any():
        runs = runs.assign(stopped_early=runs["stopped_early"].map({0: "no", 1: "yes"}))
        wanted.insert(wanted.index("train_loss"), "stopped_early")
    wanted.insert(wanted.index("train_loss"), "best_step")
    if "restarts" in runs and runs["restarts"].any():
        wanted.append("restarts")
    wanted += ["speedup", "efficiency", "shared_hardware"]
    if "shared_gpus" in runs and runs["shared_gpus"].any():
        wanted.append("shared_gpus")
    if (runs["status"] == "finished").all():
        wanted = [key for key in wanted if key not in ("status", "steps_done")]
    shown = runs[[key for key in wanted if key in runs]]
    return {
        "shared": ", ".join(f"{key} {cell_text(runs[key].dropna().iloc[0])}" for key in shared),
        "table": shown.rename(columns=lambda key: _RUN_HEADINGS.get(key, metrics.in_words(key))),
    }


def _search(comparison: Comparison | None) -> Record:
    """Return a figure for each searched setting, and for each variant."""
    figures = {}
    for choice in comparison.choices if comparison else ():
        if not choice.by:
            continue
        means = [group.spread(choice.by).get("mean", math.nan) for group in choice.among]
        scores = [mean if math.isfinite(mean) else math.nan for mean in means]
        winner = next(n for n, group in enumerate(choice.among) if group is choice.group)
        for key in choice.group.runs[0].searched:
            values = [group.runs[0].swept[key] for group in choice.among]
            title = ", ".join(filter(None, [f"search over {key}", choice.group.variant]))
            figures[title] = plots.trials(key, values, scores, choice.by, winner)
    return figures


def _restarts(results: StudyResults, name: str) -> pd.DataFrame:
    return pd.DataFrame(
        {"run": run.name, "time (UTC)": time.strftime("%F %T", time.gmtime(restart["time"]))}
        | {"cause": restart["cause"], "from step": restart["step"], "ranks then": restart["ranks"]}
        for run, result in results.finished
        if run.experiment == name
        for restart in result.get("restarts", ())
    )


def _details(results: StudyResults, own: Tables, name: str, winners: set[str]) -> Record | None:
    """These show the finished run with the most ranks, among the winners if there are any."""
    finished = [(run, result) for run, result in results.finished if run.experiment == name]
    if not finished:
        return None
    run, result = max(finished, key=lambda pair: (pair[0].name in winners, pair[1]["world_size"]))
    folds = [
        other.folder
        for other, _ in finished
        if (other.variant, other.swept | {"fold": 0}) == (run.variant, run.swept | {"fold": 0})
    ]
    info = results.dataset_of(run)["info"]
    shown = prediction_panels(folds, FinishedRun(run.folder, result, info, None).evaluation, info)
    folder = results.study.layout.plots / "experiments" / name
    ranks, parameters = (own[t][own[t]["run"] == run.name] for t in ("ranks", "parameters"))
    panels = [
        previews.for_page(p, folder, p.title)
        for p in (*shown, *previews.panels_of_run(results, run))
    ]
    figures = {"time of each rank": plots.embed(plots.balance(ranks), folder, "time of each rank")}
    return {
        "run": run.label,
        "folds_pooled": len(folds) if shown and folds[1:] else 0,
        "figures": figures | {p["title"]: p["figure"] for p in panels if p["figure"]},
        "panels": [panel for panel in panels if not panel["figure"]],
        "ranks": ranks.drop(columns=["experiment", "run"]),
        "parameters": parameters.drop(columns=["experiment", "run"]),
        "is_split": bool((parameters["placement"] != "Replicate").any()),
        "provenance": result["environment"]
        | {key: result[key] for key in ("data_fingerprint", "source_digest", "weights_sha256")},
    }


def experiment_section(
    results: StudyResults, tables: Tables, name: str, comparison: Comparison | None
) -> Record:
    own = {key: t[t["experiment"] == name] for key, t in tables.items() if "experiment" in t}
    groups, answer = groups_of(results, name), conclusions.answer(comparison) if comparison else ""
    described, search = methods(results, name, comparison), _search(comparison)
    choices = comparison.choices if comparison else ()
    winners = {run.name for choice in choices for run in choice.group.runs}
    comparison = comparison if comparison and comparison.has_variants else None
    coloured = _coloured(groups, comparison)
    grey = [] if comparison else [group for group in groups if group.label not in coloured]
    folder = results.study.layout.plots / "experiments" / name
    figures = _curves(own, coloured, grey)
    curves = {title: plots.embed(figure, folder, title) for title, figure in figures.items()}
    once = _scored_once(own["evaluations"], [name for name in scores_of(groups) if name in curves])
    curves = {title: image for title, image in curves.items() if title not in once}
    leading = _leading_curves(list(curves))
    return {
        "name": name,
        "has_variants": comparison is not None,
        "answer": answer,
        "board": _board(groups, comparison),
        "differences": conclusions.differences(comparison) if comparison else [],
        "search": {title: plots.embed(figure, folder, title) for title, figure in search.items()},
        "leading_curves": {title: curves[title] for title in leading},
        "other_curves": {title: image for title, image in curves.items() if title not in leading},
        "scored_once": _score_table(coloured | {group.label: group for group in grey}, once),
        "repeats": groups[0].repeats,
        "has_bands": any(len(group.runs) > 1 for group in groups),
        "has_grey_curves": bool(grey),
        "runs": _runs(own["runs"], _paired_scores(groups)),
        "restarts": _restarts(results, name),
        "details": _details(results, own, name, winners),
        "methods": described,
        "command": command_to_reproduce(results.study, name),
    }
