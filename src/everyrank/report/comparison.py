"""Each variant beside its experiment's baseline, paired by seed and fold."""

from collections import defaultdict
from dataclasses import dataclass

from everyrank.report import metrics
from everyrank.report.groups import (
    Choice,
    choose,
    groups_of,
    metric_to_choose_by,
    repeat_of,
    scores_of,
    settings_text,
)
from everyrank.report.significance import holm
from everyrank.report.study_results import StudyResults
from everyrank.study.choosing import sweep_chooses
from everyrank.utils.storage import Record


@dataclass(frozen=True)
class Caveat:
    brief: str
    """For the foot of a table in a paper."""
    in_full: str


NO_WINNER = Caveat(
    "No score chose among the settings.",
    "no validation score says by its name which way is better, so its first setting stands for "
    "the sweep. Name a score with best_by and best_is",
)


@dataclass(frozen=True)
class Comparison:
    experiment: str
    choices: list[Choice]
    """One for each variant, the baseline first."""
    scores: list[str]
    rows: list[Record]
    """Of the `comparison` table."""
    caveats: list[Caveat]

    @property
    def has_variants(self) -> bool:
        return self.choices[0].group.variant is not None

    def rows_of(self, metric: str) -> list[Record]:
        return [row for row in self.rows if row["metric"] == metric]


def comparisons_of(results: StudyResults) -> dict[str, Comparison]:
    """Return one for each experiment that has variants, or a sweep that chooses."""
    return {
        name: _compare(results, name)
        for name in results.study.experiments
        if (runs := results.study.runs_of(name))[0].variant is not None
        or runs[0].searched
        or sweep_chooses(runs)
    }


def _compare(results: StudyResults, experiment: str) -> Comparison:
    groups = groups_of(results, experiment)
    names = dict.fromkeys(group.variant for group in groups)
    choices = [choose([group for group in groups if group.variant == name]) for name in names]
    scores = scores_of([choice.group for choice in choices])
    by_metric = [_rows(experiment, choices, metric) for metric in scores]
    rows = [row for of_variant in zip(*by_metric, strict=True) for row in of_variant]
    return Comparison(experiment, choices, scores, rows, _caveats(results, experiment, choices))


def _rows(experiment: str, choices: list[Choice], metric: str) -> list[Record]:
    baseline, rows = choices[0], []
    for choice in choices:
        spread = choice.group.spread(metric)
        row: Record = {"experiment": experiment, "variant": choice.group.variant, "metric": metric}
        row |= {"n": 0, "baseline": baseline.group.variant, "selected_on": choice.by}
        if choice.group.finished:
            row["selected"] = settings_text(choice.group.swept) or None
        if not spread:
            row["note"] = "not measured" if choice.group.finished else "no run has finished"
        else:
            row |= {key: spread.get(key) for key in ("n", "mean", "std")}
            if choice is not baseline:
                row |= choice.group.compared_with(baseline.group, metric)
        rows.append(row)
    tested = [row for row in rows if "p_uncorrected" in row]
    corrected = holm([row["p_uncorrected"] for row in tested], len(choices) - 1)
    for row, p_value in zip(tested, corrected, strict=True):
        row["p_value"] = p_value
    return rows


def _caveats(results: StudyResults, experiment: str, choices: list[Choice]) -> list[Caveat]:
    found, runs = [], results.study.runs_of(experiment)
    finished = [(run, results.runs[run.label]) for run in runs if run.label in results.runs]
    ready = [group for choice in choices for group in choice.among if group.finished]
    has_scores = metrics.of_split(scores_of(ready), "validation")
    if sweep_chooses(runs) and has_scores and not metric_to_choose_by(ready):
        found.append(NO_WINNER)
    data = defaultdict(set)
    for run, result in finished:
        data[repeat_of(run)[1:]].add(
            (result["data_fingerprint"], result["settings"]["max_test_samples"])
        )
    has_other_folds = len({frozenset(repeat_of(r)[1:] for r in c.group.runs) for c in choices}) > 1
    if has_other_folds or any(len(kinds) > 1 for kinds in data.values()):
        found.append(
            Caveat(
                "The runs differ in their data.",
                "its runs differ in dataset or max_test_samples, so their scores may be of "
                "different samples",
            )
        )
    named = (f"test_{name}" for run in runs for name in run.settings.metrics)
    for metric in dict.fromkeys(named):
        asking = [r for run, r in finished if metric.removeprefix("test_") in run.settings.metrics]
        if lacking := sum(
            metric not in r["metrics"] for r in asking if "test_count" in r["metrics"]
        ):
            count = f"{metrics.in_words(metric)} is undefined in {lacking} of {len(asking)} runs"
            found.append(Caveat(f"The {count}.", f"{count}, which its mean leaves out"))
    if missing := sum(not results.has_ended(run) for run in runs):
        count = f"{missing} of {len(runs)} runs have no result"
        found.append(Caveat(f"{count}.", f"{count}, so the comparison is provisional"))
    subjects = {run.label for run in runs} | {n for run in runs for n in run.settings.dataset_names}
    failed = (check["subject"].split(" = ") for check in results.checks() if not check["passed"])
    if any(subjects.intersection(named) for named in failed):
        found.append(Caveat("A check failed.", "a check failed, so do not trust the comparison"))
    return found
