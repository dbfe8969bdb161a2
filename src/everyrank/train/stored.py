"""A finished run as its folder describes it, from any working directory."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from everyrank.data.sources.causes import abridged
from everyrank.study.layout import STARTED_IN
from everyrank.study.pins import pinning_downloads
from everyrank.study.provenance import starting_point
from everyrank.study.run_folder import OTHER_WEIGHTS, RunFolder
from everyrank.tasks.registry import task_named
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils import migrations
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.findings.training import CODE_CHANGED
from everyrank.utils.import_graph import code_digests, modules_behind
from everyrank.utils.settings import expand_path
from everyrank.utils.storage import Record, sha256_of
from everyrank.utils.user_code import forget_if_edited, is_user_code, split_reference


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
        places = RunFolder(self.folder).weights_like(self.result["starting_weights"], self.result)
        for path in filter(Path.is_file, places):
            if starting_point(self.settings, path, sha256_of) == self.result["starting_point"]:
                return path
        return None


@contextmanager
def opened(run_dir: str | Path) -> Iterator[StoredRun]:
    """Inside the block, the working directory is the one where the run's own paths begin."""
    given = expand_path(run_dir).resolve()
    if (given / WEIGHTS).is_symlink() and not (given / "result.json").exists():
        given = (given / WEIGHTS).resolve()  # As in the folder of `pipeline.weights()`.
    given = given.parent if given.name == WEIGHTS else given
    folder = RunFolder.holding(given)
    if folder is None or (result := folder.result()) is None:
        raise _no_run(given)
    weights = given / WEIGHTS
    if not weights.is_file():
        kept = "" if given == folder.path else " A run has best/ with keep_best, and ema/ with ema."
        raise DataError(f"{weights}: does not exist. Restore it, or train again.{kept}")
    listed = result.get("files", {WEIGHTS: result["weights_sha256"]})
    expected = listed.get(weights.relative_to(folder.path).as_posix())
    if expected and sha256_of(weights) != expected:
        raise DataError(f"{weights}: does not have the hash in its result.json. Restore it.")
    if (dataset := folder.dataset()) is None:
        raise DataError(
            f"{folder.path}: has no dataset.json of its own, and {result['data']} is gone or "
            "holds other data now. Shard the run's source again, or copy that file into the run."
        )
    with chdir(home_of(folder.path, result)):
        if is_user_code(task := result["settings"]["task"]):  # A notebook outlives its edits.
            forget_if_edited({module.path.resolve() for module in modules_behind([task])})
        schema = task_named(task)
        settings = schema.model_validate(migrations.run_record(result)["settings"])
        if changed := _changed_code(settings.code(), result):
            CODE_CHANGED.report(
                f"{folder.path}: {abridged(changed)} has changed since the run was trained."
            )
        with pinning_downloads(settings, None, dict(result.get("hub_commits", {}))):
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
    return [name for name in now if then.get(name, now[name]) != now[name]]


def home_of(folder: Path, result: Record) -> Path:
    """Return the folder where the run's relative paths begin: the one that it was started in.

    If the run has been copied away from there, a custom task's file may also be in the working
    directory, or in the run's own folder.
    """
    own, folder = folder, RunFolder(folder).home
    results, trained_in = folder.parent.parent.parent, Path(result["output_dir"])
    # Runs of the first two releases do not record it, but the study beside them may.
    notes = [note.read_text() for note in sorted(results.glob(f"studies/*/{STARTED_IN}"))]
    places = []
    for started in [result["working_directory"]] if "working_directory" in result else notes:
        moved, recorded = RunFolder(folder).places_of(started, result)
        has_moved_along = moved / os.path.relpath(trained_in, recorded) == folder
        places += [moved, recorded] if has_moved_along else [recorded]
    places += [Path.cwd(), results.parent, own]
    task = result["settings"]["task"]
    needed = split_reference(task)[0] if is_user_code(task) else Path()
    for place in places:
        if os.access(place, os.X_OK) and (place / needed).exists():
            return place
    raise StudyError(
        f"{folder}: its task is {task}, and that file is not here. Work in the study's "
        "folder, or copy the file to that path below the run's folder."
    )
