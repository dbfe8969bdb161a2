"""The format of a checkpoint: a record, whole tensors in one file, and a file of pieces for
each rank that holds pieces. All but the record are safetensors.

Any world size or strategy can load it. The history lies in a log beside the run's checkpoints,
each of which names the length and checksum of the part that it covers.
"""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from everyrank.strategies.tensor_files import StoredTensors
from everyrank.study.run_folder import CHECKPOINT
from everyrank.train.history import LOGGED, History
from everyrank.utils import migrations
from everyrank.utils.errors import DataError, TrainingError
from everyrank.utils.storage import (
    Record,
    digest_of,
    read_record,
    replacing_folder,
    sha256_of,
    unreadable,
    write_record,
)

_TENSORS = "state.safetensors"
_GROUPS = ("model", "buffers", "optimizer", "ledger", "best", "average")


@dataclass
class Checkpoint:
    record: Record
    whole: dict[str, Tensor]
    """Each named `group/name`."""
    parts: dict[Path, str]
    """The files of pieces that the ranks have written, with their checksums."""
    history: History


@dataclass
class Loaded:
    record: Record
    tensors: dict[str, StoredTensors]
    """By group. `buffers` holds those that are not persistent, and so not under `model`."""
    history: History


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Tell a file that is gone from one that cannot be read just now."""
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(f"{path}: is missing.") from error
    except OSError as error:
        raise unreadable(path, error) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failed write."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        full = getattr(error, "errno", None) == errno.ENOSPC or "No space" in str(error)
        raise TrainingError(
            f"{path}: cannot be written ({'the disk is full' if full else error}). Earlier "
            "checkpoints are whole: make room, and the same command resumes from the last."
        ) from error


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def has_its_log(folder: Path, record: Record) -> bool:
    return "log" not in record or folder.with_name(record["log"]["name"]).exists()


def logged(folder: Path, record: Record) -> bytes:
    log, path = record["log"], folder.with_name(record["log"]["name"])
    with _reading(path), path.open("rb") as file:
        text = file.read(log["bytes"])
    if hashlib.sha256(text).hexdigest() != log["sha256"]:
        raise DataError(f"{path}: is cut short or changed.")
    return text


def _files(record: Record) -> dict[str, str]:
    return {_TENSORS: record["tensors_sha256"]} | record.get("parts", {})


def verify_own_files(folder: Path) -> Record:
    """Return a checkpoint's record, if the files in its folder are as they were written."""
    stored = read_record(folder / CHECKPOINT, "checkpoint")
    if stored.get("sha256") != digest_of(stored.get("content")):
        raise DataError(f"{folder / CHECKPOINT}: has changed since it was written.")
    for name, checksum in _files(stored["content"]).items():
        with _reading(folder / name):
            if sha256_of(folder / name) != checksum:
                raise DataError(f"{folder / name}: is cut short or changed.")
    return stored["content"]


def verify(folder: Path) -> Record:
    """Check the log too, if it is there. Without it, only the tables lack the earlier steps."""
    record = verify_own_files(folder)
    if "log" in record and has_its_log(folder, record):
        logged(folder, record)
    return record


def is_shared(folder: Path) -> bool:
    """Whether a longer run of the same settings would have had just this state at this step."""
    return bool(read_record(folder / CHECKPOINT, "checkpoint")["content"].get("is_shared"))


def load(folder: Path) -> Loaded:
    """Open a checkpoint that `verify` has passed."""
    stored = read_record(folder / CHECKPOINT, "checkpoint")
    record = stored["content"]
    with _reading(folder):
        paths = [folder / name for name in _files(record)]
        groups = {group: StoredTensors(paths, f"{group}/") for group in _GROUPS}
    if stored["version"] == 1:
        return Loaded(record, groups, History(**migrations.history(record["history"])))
    history = History(**record["history"])
    if has_its_log(folder, record):
        for line in logged(folder, record).splitlines():
            for name, entries in json.loads(line).items():
                getattr(history, name).extend(entries)
    else:
        history.training_s = 0.0
    return Loaded(record, groups, history)


class HistoryLog:
    """Appends one JSON line at each checkpoint, with all that the history has gained since."""

    def __init__(self, path: Path) -> None:
        self._path, self._bytes, self._hash = path, 0, hashlib.sha256()
        self._written = dict.fromkeys(LOGGED, 0)

    def resume_from(self, folder: Path, checkpoint: Loaded) -> None:
        """Go on where a checkpoint left this log. After any other's, the first line has it all."""
        record = checkpoint.record
        is_here = "log" in record and folder.with_name(record["log"]["name"]) == self._path
        if is_here and has_its_log(folder, record):
            self._hash.update(logged(folder, record))
            self._bytes = record["log"]["bytes"]
            self._written = {name: len(getattr(checkpoint.history, name)) for name in LOGGED}

    def append(self, history: History) -> Record:
        news = {name: getattr(history, name)[done:] for name, done in self._written.items()}
        line = json.dumps({name: entries for name, entries in news.items() if entries}).encode()
        with self._path.open("ab") as file:
            file.truncate(self._bytes)  # A killed job may have written past its last checkpoint.
            self._bytes += file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._hash.update(line + b"\n")
        self._written = {name: len(getattr(history, name)) for name in LOGGED}
        return {"name": self._path.name, "bytes": self._bytes, "sha256": self._hash.hexdigest()}


def save(folder: Path, checkpoint: Checkpoint, log: HistoryLog) -> None:
    with writing(folder), replacing_folder(folder) as fresh:
        save_file(checkpoint.whole, fresh / _TENSORS)
        for path in checkpoint.parts:
            path.replace(fresh / path.name)
        content = checkpoint.record | {
            "history": checkpoint.history.unlogged(),
            "log": log.append(checkpoint.history),
            "tensors_sha256": sha256_of(fresh / _TENSORS),
            "parts": {path.name: checksum for path, checksum in checkpoint.parts.items()},
        }
        content = json.loads(json.dumps(content))  # As it will be read: all keys become text.
        record = {"sha256": digest_of(content), "content": content}
        write_record(fresh / CHECKPOINT, "checkpoint", record)
