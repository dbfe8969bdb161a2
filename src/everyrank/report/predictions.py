"""Figures of the test predictions: confusion matrix, ROC and precision-recall curves, mistakes."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from everyrank.report.table_files import unescaped
from everyrank.study.run_folder import TEST_PREDICTIONS
from everyrank.utils.errors import describe
from everyrank.utils.figures import new_figure
from everyrank.utils.findings.training import OUTPUT_OUT_OF_DATE
from everyrank.utils.panels import Panel
from everyrank.utils.storage import Record

_MOST_CLASSES_IN_MATRIX = 100
_MOST_LABELLED_CLASSES = 20
_MOST_CURVES = 10
_MOST_POINTS = 1000
_MISTAKES_SHOWN = 12
_SHOWN = ("file", "row", "sample", "group", "label", "prediction")


def _confusion(counts: np.ndarray, classes: list[str]) -> Panel:
    figure = new_figure(4.4, 3.6)
    axes = figure.subplots()
    axes.imshow(counts, cmap="Blues", vmin=0)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_LABELLED_CLASSES:
        names = [name[:14] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(range(len(names)), names)
        size = 9 if len(classes) < 6 else 6
        for true, predicted in zip(*np.nonzero(counts), strict=True):
            count = counts[true, predicted]
            colour = "white" if count > counts.max() / 2 else "black"
            axes.text(predicted, true, count, ha="center", va="center", color=colour, size=size)
    return Panel("confusion matrix", figure=figure)


def positives_by_threshold(is_positive: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """Return the true and the false positives at each distinct score, from the highest down."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    true = np.cumsum(is_positive[order])[ends]
    return [true, ends + 1 - true]


def _thinned(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _MOST_POINTS)).astype(int)


def _curves(frame: pd.DataFrame, classes: list[str], positive: str | None) -> list[Panel]:
    """One curve for the positive class, or one for each common class against the rest."""
    counts = frame["label"].value_counts()
    names = [positive or classes[1]] if len(classes) == 2 else list(counts.index[:_MOST_CURVES])
    names = [name for name in classes if name in names and f"probability_{name}" in frame]
    if len(counts) < 2 or not names:
        return []
    roc, precision_recall = (new_figure(4.4, 3.6).subplots() for _ in range(2))
    for name in names:
        scores = frame[f"probability_{name}"].to_numpy(float)
        true, false = positives_by_threshold((frame["label"] == name).to_numpy(), scores)
        shown, label = _thinned(len(true)), f" {name[:20]}"
        recall, precision = true[shown] / true[-1], (true / (true + false))[shown]
        roc.plot([0, *false[shown] / false[-1]], [0, *recall], label=label, linewidth=1.2)
        precision_recall.step([0, *recall], [precision[0], *precision], label=label, linewidth=1.2)
    roc.plot([0, 1], [0, 1], ":", color="0.6")
    roc.set(xlabel="false positive rate", ylabel="true positive rate")
    precision_recall.set(xlabel="recall", ylabel="precision", ylim=(0, 1.03))
    roc.legend(frameon=False, fontsize=8, loc="lower right")
    precision_recall.legend(frameon=False, fontsize=8, loc="lower left")
    return [
        Panel("ROC curve", roc.figure),
        Panel("precision-recall curve", precision_recall.figure),
    ]


def _mistakes(title: str, worst: pd.DataFrame, measure: str) -> list[Panel]:
    shown = worst[[column for column in (*_SHOWN, measure) if column in worst]]
    return [Panel(title, rows=shown.to_dict("records"))] if len(shown) else []


def _of_classifier(frame: pd.DataFrame, classes: list[str], positive: str | None) -> list[Panel]:
    panels = []
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        counts = pd.crosstab(frame["label"], frame["prediction"])
        counts = counts.reindex(index=classes, columns=classes, fill_value=0)
        panels.append(_confusion(counts.to_numpy(), classes))
    frame = frame.assign(probability=frame["probability"].astype(float)).dropna(
        subset="probability"
    )
    worst = frame[frame["label"] != frame["prediction"]].nlargest(_MISTAKES_SHOWN, "probability")
    return [
        *panels,
        *_curves(frame, classes, positive),
        *_mistakes("Most confident mistakes", worst, "probability"),
    ]


def _scatter(frame: pd.DataFrame) -> Figure:
    shown, figure = frame.iloc[_thinned(len(frame))], new_figure(4.4, 3.6)
    axes = figure.subplots()
    axes.plot(shown["label"], shown["prediction"], ".", markersize=3, alpha=0.6)
    axes.plot(*[[frame["label"].min(), frame["label"].max()]] * 2, ":", color="0.4")
    some = f" ({len(shown):,} of {len(frame):,} samples)" * (len(shown) < len(frame))
    axes.set(xlabel=f"true{some}", ylabel="predicted")
    return figure


def _of_regressor(frame: pd.DataFrame) -> list[Panel]:
    frame = frame.astype({"label": float, "prediction": float})
    frame = frame.assign(error=frame["prediction"] - frame["label"])
    worst = frame.loc[frame["error"].abs().nlargest(_MISTAKES_SHOWN).index]
    return [
        Panel("predicted against true", _scatter(frame)),
        *_mistakes("Largest errors", worst, "error"),
    ]


def _of_files(files: list[Path], classes: list[str], positive: str | None) -> list[Panel]:
    frames = [pd.read_csv(file, dtype=str, keep_default_na=False) for file in files]
    frame = unescaped(pd.concat(frames, ignore_index=True))
    if "probability" not in frame:
        return _of_regressor(frame)
    named = [c.removeprefix("probability_") for c in frame if c.startswith("probability_")]
    return _of_classifier(
        frame, named or classes or sorted({*frame["label"], *frame["prediction"]}), positive
    )


def prediction_panels(folders: list[Path], evaluation: Record, info: Record) -> list[Panel]:
    """Pool the predictions of these runs. Without any, a task's own `confusion` is drawn."""
    files = [folder / TEST_PREDICTIONS for folder in folders]
    classes = list(map(str, info.get("classes") or ()))
    if all(map(Path.is_file, files)):
        try:
            return _of_files(files, classes, info.get("positive"))
        except (KeyError, ValueError) as error:  # As when a spreadsheet has saved it again.
            OUTPUT_OUT_OF_DATE.report(
                f"{files[0]}: is not as the run wrote it ({describe(error)}), so it is not drawn."
            )
    matrix = evaluation.get("test_confusion")
    size = len(matrix) if isinstance(matrix, list) else 0
    if not size or any(not isinstance(row, list) or len(row) != size for row in matrix or ()):
        return []
    return [
        _confusion(
            np.array(matrix), classes if len(classes) == size else list(map(str, range(size)))
        )
    ]
