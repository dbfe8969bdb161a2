"""The stages of a study's jobs that come before training: sharding and the audit."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock

from everyrank.data.shards.manifest import DATASET, MANIFEST
from everyrank.data.sources.parts import Part
from everyrank.data.sources.sharding import write_dataset, write_part
from everyrank.study import store
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState
from everyrank.utils.errors import DataError, ShardError
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, remove_folder, write_record


def has_shards_to_write(study: Study, name: str) -> bool:
    dataset = study.dataset(name)
    if isinstance(dataset.origin, Path) and not dataset.origin.exists():
        raise DataError(
            f"{dataset.origin.absolute()} does not exist. Correct the source of {name}."
        )
    if dataset.is_read_in_place:
        echo(f"{name}: existing shards are read in place; there is nothing to write")
    return not dataset.is_read_in_place


def read_part(state: StudyState, name: str, part: Part, cores: int) -> None:
    dataset = state.study.datasets[name]
    write_part(dataset, state.data(name), state.digests.dataset(name), part, cores)


def sharding_lock(state: StudyState, name: str) -> AbstractContextManager[object]:
    """A second job for the same shards waits, and then finds them written."""
    folder = state.data(name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_name(f".{name}.lock"))


def write_shards(state: StudyState, name: str, cores: int) -> None:
    folder, shown = state.data(name), state.study.layout.data(name)
    if not (folder / DATASET).exists():
        remove_folder(folder)
        if (shown / MANIFEST).exists():  # An audit of the source in place, to compare it with.
            folder.mkdir(parents=True)
            shutil.copy(shown / MANIFEST, folder)
    write_dataset(state.study.datasets[name], folder, state.digests.dataset(name), cores)
    state.forget()


def show_shards(state: StudyState, name: str, key: str | None = None) -> None:
    """`key` is the pipeline's, which is another one if the source was not final when it planned."""
    store.publish_shards(state, name)
    state.digests.save()  # Or the next job would hash the whole source again.
    planned = state.study.layout.stored_data(name, key) if key else state.data(name)
    if planned == state.data(name):
        return
    if not planned.is_symlink():
        if (planned / DATASET).exists():
            raise DataError(f"{name}: has changed while the pipeline ran. Run it again.")
        remove_folder(planned)
    store.symlink(state.data(name), planned)


def shard_dataset(study: Study, name: str, cores: int = 1, force: bool = True) -> None:
    if has_shards_to_write(study, name):
        state = StudyState(study)
        with sharding_lock(state, name):
            if force or state.dataset(name) is None:
                write_shards(state, name, cores)
            show_shards(state, name)


def shard_if_needed(study: Study, run: Run) -> None:
    for name in run.settings.dataset_names:
        shard_dataset(study, name, force=False)


def folder_to_audit(state: StudyState, name: str) -> Path:
    folder = state.data(name)
    if state.study.datasets[name].is_read_in_place:
        if folder.is_symlink():  # To the shards that it had with `repack`.
            folder.unlink(missing_ok=True)
    elif state.dataset(name) is None:
        raise state.unsharded(name)
    return folder


def store_audit(state: StudyState, name: str, record: Record, faults: str, key: str) -> None:
    """A failed audit is shown for the report, and not stored: the next run tries again."""
    layout = state.study.layout
    write_record(layout.audit(name), "audit", {"digest": state.digests.audit(name)} | record)
    if faults:
        layout.stored_audit(name, key).unlink(missing_ok=True)
        raise ShardError(f"the audit of {name} failed:{faults}")
    store.hard_link(layout.audit(name), layout.stored_audit(name, key))
