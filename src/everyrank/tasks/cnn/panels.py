"""The test images that the classifier got most wrong."""

import numpy as np

from everyrank.tasks.finished import FinishedRun
from everyrank.utils.panels import Panel, Picture


def _mistakes(run: FinishedRun) -> list[Picture]:
    classes, test, pictures = run.info["classes"], run.split("test"), []
    for mistake in run.evaluation["test_mistakes"]:
        sample = test[int(np.searchsorted(test.index["key"], mistake["key"]))]
        caption = f"{classes[mistake['label']]}, taken for {classes[mistake['guess']]}"
        pictures.append(Picture(sample["image"], caption))
    return pictures


def panels(run: FinishedRun) -> list[Panel]:
    if run.data and run.evaluation.get("test_mistakes"):
        return [Panel("Worst mistakes", pictures=_mistakes(run))]
    return []
