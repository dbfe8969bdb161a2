"""A comparison in words."""

from collections import defaultdict

from everyrank.report import metrics
from everyrank.report.comparison import Comparison
from everyrank.report.groups import Choice
from everyrank.report.scoreboard import decimals_for
from everyrank.report.significance import LEVEL
from everyrank.utils.storage import Record


def _main_score(comparison: Comparison) -> str | None:
    """A reader asks for the first of `metrics`, or for accuracy or the like, before the loss."""
    reported = metrics.headline(comparison.scores)
    asked = [f"test_{name}" for name in comparison.choices[0].group.runs[0].settings.metrics]
    telling = [name for name in reported if metrics.direction(name) and not name.endswith("_loss")]
    return next((name for name in (*asked, *telling, *reported) if name in reported), None)


def _finding(row: Record) -> str:
    if "p_value" not in row:
        return row["note"]
    if row["p_value"] >= LEVEL:
        return "not clearly different"
    if way := metrics.direction(row["metric"]):
        return "better" if way * row["difference"] > 0 else "worse"
    return "higher" if row["difference"] > 0 else "lower"


def _differences_in(comparison: Comparison, metric: str) -> list[Record]:
    rows, shown = comparison.rows_of(metric), []
    signed = f"+.{decimals_for(rows)}f"
    for row in rows[1:]:
        cells = {"metric": metrics.in_words(metric), "variant": row["variant"]}
        cells["difference"] = f"{row['difference']:{signed}}" if "difference" in row else ""
        cells |= {"finding": _finding(row), "interval": "", "p": ""}
        if "p_value" in row:
            cells["interval"] = f"{row['ci_low']:{signed}} to {row['ci_high']:{signed}}"
            cells["p"] = f"{row['p_value']:.2g}"
        shown.append(cells)
    return shown


def differences(comparison: Comparison) -> list[Record]:
    """Return each test on a reported score as text, the main score first."""
    main = _main_score(comparison)
    scores = sorted(metrics.headline(comparison.scores), key=lambda name: name != main)
    return [cells for metric in scores for cells in _differences_in(comparison, metric)]


def _winner(choice: Choice, metric: str | None) -> str:
    if choice.by is None:
        return ""
    spread = choice.group.spread(metric) if metric else {}
    score = f", and has a {metrics.in_words(str(metric))} of {spread['mean']:.4g}" if spread else ""
    return f"{choice.group.label} is best by {metrics.in_words(choice.by)}{score}."


def answer(comparison: Comparison) -> str:
    """Say in one sentence how the variants compare with the baseline on the main score.

    Without variants, name the winner of the sweep.
    """
    metric = _main_score(comparison)
    if not comparison.has_variants:
        return _winner(comparison.choices[0], metric)
    if metric is None or len(comparison.choices) < 2:
        return ""
    by_finding = defaultdict(list)
    for row in _differences_in(comparison, metric):
        size = f" ({row['difference']})" if row["difference"] else ""
        by_finding[row["finding"] if row["p"] else "untested"].append(row["variant"] + size)
    parts = [
        f"{' and '.join(names)} {'are' if names[1:] else 'is'} {finding}"
        for finding, names in by_finding.items()
    ]
    baseline = comparison.choices[0].name
    return f"Compared with {baseline} on {metrics.in_words(metric)}, {'; '.join(parts)}."
