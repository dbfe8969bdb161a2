"""Puts the panels of tasks and dataset kinds into the form that the page shows."""

import base64
import io
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from everyrank.data.shards.manifest import DATASET, fold_folder
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.base import reader_of
from everyrank.report import plots
from everyrank.report.study_results import StudyResults
from everyrank.study.schema import Run
from everyrank.tasks.finished import FinishedRun
from everyrank.utils.panels import Panel
from everyrank.utils.storage import Record, read_record
from everyrank.utils.user_code import load_reference


def _png(image: np.ndarray) -> str:
    buffer = io.BytesIO()
    thumbnail = Image.fromarray(image[..., :3] if image.shape[2] >= 3 else image[..., 0])
    thumbnail.thumbnail((128, 128))
    thumbnail.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def is_readable(results: StudyResults, dataset: str) -> bool:
    """Damaged shards are for the audit to report; the page has to be written all the same."""
    audit = results.audits.get(dataset) if dataset in results.datasets else None
    return audit is not None and all(check["passed"] for check in audit["checks"])


def _preview_panels(result: Record) -> list[Panel]:
    """Show what `everyrank preview` prints. Runs of earlier releases have not stored it."""
    rows = result.get("preview", [])
    legend = ", with the scored tokens in [[ ]]" if any("tokens" in row for row in rows) else ""
    return [Panel(f"The first rows as the model got them{legend}", rows=rows)] if rows else []


def panels_of_run(results: StudyResults, run: Run) -> list[Panel]:
    result = results.runs[run.label]
    drawn = [Panel("What the run has drawn", rows=result["mixture"])] if "mixture" in result else []
    return [*drawn, *_task_panels(results, run), *_preview_panels(result)]


def _seed(seed: int) -> None:
    """A task may draw samples for its pictures. Only a task that needs torch has imported it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _task_panels(results: StudyResults, run: Run) -> list[Panel]:
    reference, datasets = run.settings.panels_reference(), run.settings.dataset_names
    if reference is None or not results.datasets.keys() >= set(datasets):
        return []
    has_data = not run.settings.is_mixture and is_readable(results, datasets[0])
    data = results.state.data_of(run) if has_data else None
    info = results.dataset_of(run)["info"]
    panels = load_reference(reference)
    _seed(run.settings.seed)
    return panels(FinishedRun(run.folder, results.runs[run.label], info, data))


def panel_of_dataset(results: StudyResults, name: str) -> Panel:
    """Show a few samples, spread over the training split."""
    dataset = results.study.datasets[name]
    folder = fold_folder(results.state.data(name), 1 if dataset.split.folds else None)
    reader, train = reader_of(dataset), ShardDataset(folder / "train")
    places = np.unique(np.linspace(0, len(train) - 1, reader.samples_shown).astype(int))
    info = read_record(folder / DATASET, "dataset")["info"]
    _seed(dataset.split.seed)
    return reader.preview([train[int(place)] for place in places], info)


def for_page(panel: Panel, folder: Path, name: str) -> Record:
    """Figures are also saved in `folder`, under names that start with `name`."""

    def address(image: object, suffix: object) -> str:
        if isinstance(image, np.ndarray):
            return _png(image)
        return plots.embed(image, folder, f"{name}_{suffix}".rstrip("_"))  # type: ignore[arg-type]

    return {
        "title": panel.title,
        "figure": panel.figure and address(panel.figure, ""),
        "pictures": [
            {"image": address(image, number), "caption": caption}
            for number, (image, caption) in enumerate(panel.pictures)
        ],
        "rows": pd.DataFrame(panel.rows),
        "clips": [
            {"name": clip.name, "notes": clip.notes, "image": address(clip.figure, clip.name)}
            for clip in panel.clips
        ],
    }
