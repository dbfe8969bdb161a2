"""A finished run as its folder describes it, from any working directory."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from everyrank.data.sources.causes import abridged
from everyrank.study.digests import code_digests
from everyrank.study.layout import STARTED_IN
from everyrank.study.provenance import starting_point
from everyrank.study.run_folder import OTHER_WEIGHTS, RunFolder
from everyrank.tasks.registry import task_named
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.progress import warn
from everyrank.utils.settings import expand_path
from everyrank.utils.storage import Record, sha256_of
from everyrank.utils.user_code import is_user_code, split_reference


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    weights: Path
    result: Record
    dataset: Record
    """The record of the data that it trained on."""
    settings: Experiment

    def starting_weights(self) -> Path | None:
        """Return the file that `init_from` meant, if it is still there, or has moved along."""
        if not self.result["starting_weights"]:
            return None
        recorded = Path(self.result["starting_weights"])
        moved = self.folder / os.path.relpath(recorded, self.result["output_dir"])
        for path in filter(Path.is_file, (moved.resolve(), recorded)):
            if starting_point(self.settings, path, sha256_of) == self.result["starting_point"]:
                return path
        return None


@contextmanager
def opened(run_dir: str | Path) -> Iterator[StoredRun]:
    """Inside the block, the working directory is the one where the run's own paths begin."""
    given = expand_path(run_dir).resolve()
    given = given.parent if given.name == WEIGHTS else given
    folder = RunFolder.holding(given)
    if folder is None or (result := folder.result()) is None:
        raise _no_run(given)
    weights = given / WEIGHTS
    if not weights.is_file():
        kept = "" if given == folder.path else " A run has best/ with keep_best, and ema/ with ema."
        raise DataError(f"{weights}: does not exist. Restore it, or train again.{kept}")
    if given == folder.path and sha256_of(weights) != result["weights_sha256"]:
        raise DataError(f"{weights}: does not have the hash in its result.json. Restore it.")
    if (dataset := folder.dataset()) is None:
        raise DataError(
            f"{folder.path}: has no dataset.json of its own, and {result['data']} is gone or "
            "holds other data now. Shard the run's source again, or copy that file into the run."
        )
    with chdir(_home(folder.path, result)):
        schema = task_named(result["settings"]["task"])
        settings = schema.model_validate(schema.as_recorded(result["settings"]))
        if changed := _changed_code(settings.code(), result):
            warn(f"{folder.path}: {abridged(changed)} has changed since the run was trained.")
        yield StoredRun(folder.path, weights, result, dataset, settings)


def _no_run(path: Path) -> DataError:
    patterns = ("*/result.json", "*/*/result.json", "runs/*/*/result.json")
    below = sorted(found.parent for pattern in patterns for found in path.glob(pattern))
    other = " or ".join(f"{name}/" for name in OTHER_WEIGHTS)
    advice = f"Name a folder such as results/runs/EXPERIMENT/default, or its {other}."
    return DataError(
        f"{path}: is not a finished run, as it has no result.json. "
        + (f"Did you mean {abridged(below)}?" if below else advice)
    )


def _changed_code(references: list[str], result: Record) -> list[str]:
    """Only the user's own files count. The first release recorded no digest of each."""
    own = [reference for reference in references if is_user_code(reference)]
    now, then = code_digests(*own) if own else {}, result.get("code", {})
    return [name for name in now if name != "everyrank" and then.get(name, now[name]) != now[name]]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield str(split_reference(value)[0]) if is_user_code(value) else value
    elif isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(entry)


def _home(folder: Path, result: Record) -> Path:
    """Choose the folder that has most of the files that the run names, with the task unchanged."""
    settings, task = result["settings"], result["settings"]["task"]
    notes = sorted(folder.parent.parent.parent.glob(f"studies/*/{STARTED_IN}"))
    places = [Path.cwd(), *(Path(note.read_text()) for note in notes), folder, *folder.parents]
    named = [task, settings["model"], settings.get("inputs"), result["dataset"]["kind"]]
    paths = [expand_path(text) for text in _texts_in(named) if text]

    def fit(place: Path) -> tuple[bool, bool, int]:
        has_task = not is_user_code(task) or (place / split_reference(task)[0]).is_file()
        if not has_task:
            return False, False, 0
        with chdir(place):
            # Path.exists would raise on a text that is too long for a path, such as a prompt.
            found = sum(map(os.path.exists, paths))
            return True, not _changed_code([task], result), found

    home = max((place for place in places if os.access(place, os.X_OK)), key=fit)
    if not fit(home)[0]:
        raise StudyError(
            f"{folder}: its task is {task}, and that file is not here. Work in the study's "
            "folder, or copy the file to that path below the run's folder."
        )
    return home
