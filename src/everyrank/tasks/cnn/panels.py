"""The confusion matrix, and the test images that the classifier got most wrong."""

import numpy as np
from matplotlib.figure import Figure

from everyrank.tasks.finished import FinishedRun
from everyrank.utils.figures import new_figure
from everyrank.utils.panels import Panel, Picture

_MOST_LABELLED_CLASSES = 20


def _confusion(matrix: list[list[int]], classes: list[str]) -> Figure:
    counts, figure = np.array(matrix), new_figure(4.4, 3.6)
    axes = figure.subplots()
    axes.imshow(counts, cmap="Blues")
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_LABELLED_CLASSES:
        names = [name[:14] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(range(len(names)), names)
        for true, guess in zip(*np.nonzero(counts), strict=True):
            colour = "white" if counts[true, guess] > counts.max() / 2 else "black"
            axes.text(
                guess, true, counts[true, guess], ha="center", va="center", color=colour, size=6
            )
    return figure


def _mistakes(run: FinishedRun) -> list[Picture]:
    classes, test, pictures = run.info["classes"], run.split("test"), []
    for mistake in run.evaluation["test_mistakes"]:
        sample = test[int(np.searchsorted(test.index["key"], mistake["key"]))]
        caption = f"{classes[mistake['label']]}, taken for {classes[mistake['guess']]}"
        pictures.append(Picture(sample["image"], caption))
    return pictures


def panels(run: FinishedRun) -> list[Panel]:
    shown = []
    if matrix := run.evaluation.get("test_confusion"):
        shown.append(Panel("confusion matrix", figure=_confusion(matrix, run.info["classes"])))
    if run.data and run.evaluation.get("test_mistakes"):
        shown.append(Panel("Worst mistakes", pictures=_mistakes(run)))
    return shown
