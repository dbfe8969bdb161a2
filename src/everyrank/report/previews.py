"""Puts the panels of tasks and dataset kinds into the form that the page shows."""

import base64
import io
import random
import sys
from pathlib import Path
from typing import Any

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
from everyrank.utils.errors import StudyError
from everyrank.utils.panels import Panel
from everyrank.utils.storage import Record, read_record
from everyrank.utils.user_code import load_reference

_MOST_PIXELS = 256


def _pixels(image: Any) -> np.ndarray:
    """Take a tensor or an array, with its channels first, last or left out."""
    pixels = np.asarray(image.detach().cpu().double() if hasattr(image, "detach") else image)
    is_bytes = str(image.dtype).endswith("uint8")
    pixels = pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and pixels.shape[2] > 4 >= pixels.shape[0]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise StudyError(
            f"panels: an array of shape {list(pixels.shape)} is not one picture. Give each image "
            "its own Picture, or join them with torchvision.utils.make_grid."
        )
    if not is_bytes:  # From 0 to 1 is black to white, and any other range is stretched to that.
        pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
        if pixels.min() < 0 or pixels.max() > 1:
            pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        pixels = (pixels * 255).round()
    return pixels.astype(np.uint8)[..., slice(3) if pixels.shape[2] >= 3 else 0]


def _png(image: Any) -> str:
    buffer = io.BytesIO()
    is_array = not isinstance(image, Image.Image)
    thumbnail = Image.fromarray(_pixels(image)) if is_array else image.convert("RGB")
    thumbnail.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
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
    found = panels(FinishedRun(run.folder, results.runs[run.label], info, data))
    found = [] if found is None else found if type(found) in (list, tuple) else [found]
    bare = [picture for picture in found if not isinstance(picture, Panel)]
    return [p for p in found if isinstance(p, Panel)] + [Panel("Pictures", pictures=bare)] * bool(
        bare
    )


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

    def address(image: Any, suffix: object) -> str:
        if not hasattr(image, "savefig"):
            return _png(image)
        return plots.embed(image, folder, f"{name}_{suffix}".rstrip("_"))

    pictures = (own if isinstance(own, tuple) else (own, "") for own in panel.pictures)
    return {
        "title": panel.title,
        "figure": None if panel.figure is None else address(panel.figure, ""),
        "pictures": [
            {"image": address(image, number), "caption": caption}
            for number, (image, caption) in enumerate(pictures)
        ],
        "rows": pd.DataFrame(panel.rows),
        "clips": [
            {"name": clip.name, "notes": clip.notes, "image": address(clip.figure, clip.name)}
            for clip in panel.clips
        ],
    }
