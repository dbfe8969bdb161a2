"""Keeps finished work in `results/store/`, and shows a study's own under the usual paths.

A run's files are hard links, so that a copy of `results/runs/` holds the weights. Shards can be
made again, and get a symbolic link.
"""

import os
import shutil
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from everyrank.data.shards.manifest import DATASET, MANIFEST
from everyrank.study.layout import KEY_LENGTH, Layout
from everyrank.study.run_folder import LOCK, RunFolder
from everyrank.study.schema import Run
from everyrank.study.state import StudyState
from everyrank.tasks.settings import WEIGHTS
from everyrank.utils.errors import DataError
from everyrank.utils.progress import echo
from everyrank.utils.storage import (
    record_if_any,
    remove_folder,
    replacing_folder,
    sha256_of,
    write_record,
)


def hard_link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        partial.hardlink_to(source)
    except OSError:  # Another disk, or a file system without hard links.
        shutil.copy2(source, partial)
    partial.replace(target)
    partial.unlink(missing_ok=True)  # Renaming does nothing if both are links to one file.


def symlink(target: Path, link: Path) -> None:
    """Point a relative link at `target`, in one move, so that the results folder can be moved."""
    link.parent.mkdir(parents=True, exist_ok=True)
    partial = link.with_name(f".{link.name}.{os.getpid()}.partial")
    partial.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))
    partial.replace(link)


@cache
def lock(layout: Layout) -> BaseFileLock:
    """Hold the results folder until this process ends, however it ends."""
    layout.root.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(layout.root / LOCK).acquire(timeout=0).lock
    except Timeout as error:
        raise DataError(
            f"{layout.root}: another pipeline is running here. Wait, or give this study its own "
            "folder with the key results."
        ) from error


def save_run(folder: RunFolder, key: str) -> None:
    """Add the result in a run's folder to the store. Other weights under that key move aside."""
    target, result = RunFolder(folder.store / key), folder.result()
    assert result
    if (target.path / WEIGHTS).exists():
        before = target.result()
        theirs = before["weights_sha256"] if before else sha256_of(target.path / WEIGHTS)
        aside = target.path.with_name(f"{key}-{theirs[:KEY_LENGTH]}")
        if theirs != result["weights_sha256"] and not aside.exists():
            target.path.rename(aside)
    with replacing_folder(target.path) as fresh:
        for name in folder.result_files():
            hard_link(folder.path / name, fresh / name)


def save_shown_run(folder: RunFolder) -> None:
    """Before a result is replaced. It is not in the store if an earlier release wrote it."""
    result = folder.result()
    if result is None or not (folder.path / WEIGHTS).exists():
        return
    copies = (stored for stored in folder.stored() if stored.result() == result)
    if not any(stored.has_files_of(folder) for stored in copies):
        save_run(folder, f"{int(result.get('time', 0))}-{result['weights_sha256'][:KEY_LENGTH]}")


def show_run(stored: RunFolder, folder: RunFolder) -> None:
    """Put a stored result in the run's folder. `result.json` leaves first and comes last."""
    if stored == folder:
        return
    save_shown_run(folder)
    for name in folder.result_files():
        (folder.path / name).unlink()
    for name in reversed(stored.result_files()):
        hard_link(stored.path / name, folder.path / name)


def publish_run(state: StudyState, run: Run) -> None:
    if state.result(run) is None and (stored := state.stored(run)):
        show_run(stored, RunFolder(run.folder))
        state.forget(run)
        echo(f"{run.folder}: now shows the stored result {stored.path.name}")


def publish_shards(state: StudyState, name: str) -> None:
    layout = state.study.layout
    if state.dataset(name) is None or state.shows_shards(name):
        return
    if (shown := layout.data(name)).exists() and not shown.is_symlink():
        # An earlier release wrote its shards here, and its runs may need them.
        if record := record_if_any(shown / DATASET, "dataset"):
            place = layout.stored_data(name, record["digest"][:KEY_LENGTH])
            if not (place / DATASET).exists():
                remove_folder(place)
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(shown, place)
        elif any(path.name != MANIFEST for path in shown.iterdir()):
            raise DataError(f"{shown}: holds files that everyrank did not write. Move them away.")
        remove_folder(shown)
    symlink(state.data(name), shown)


def publish_audit(state: StudyState, name: str) -> None:
    layout = state.study.layout
    if state.audit(name) is None:
        for path in layout.stored_audit(name, "any").parent.glob("*.json"):
            if state.audit_in(name, path):
                hard_link(path, layout.audit(name))
                state.forget()


def publish(state: StudyState) -> None:
    """Show all of a study's stored work, and note in `current.json` whose it is."""
    study = state.study
    for name in study.datasets:
        publish_shards(state, name)
        publish_audit(state, name)
    for run in study.runs:
        publish_run(state, run)
    shown = state.what_is_shown()
    if state.noted_as_shown() != shown:
        write_record(study.layout.current, "current", {"shown": shown})
    state.digests.save()
