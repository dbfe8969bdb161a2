"""Checkpoints: whole tensors in one safetensors file, so any world size or strategy loads them."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from everyrank.errors import DataError, TrainingError
from everyrank.progress import say, warn
from everyrank.storage import (
    Record,
    digest_of,
    read_record,
    remove_folder,
    replacing_folder,
    sha256_of,
    write_record,
    write_text,
)

_RECORD, _TENSORS = "checkpoint.json", "state.safetensors"


@dataclass
class Checkpoint:
    record: Record
    tensors: dict[str, dict[str, Tensor]]
    """By group: `model`, `optimizer`, `ledger` and `best`."""

    @property
    def step(self) -> int:
        return len(self.record["history"]["steps"])


def verify(folder: Path) -> Record:
    """Return a checkpoint's record, if both of its files are as they were written."""
    stored = read_record(folder / _RECORD, "checkpoint")
    if stored.get("sha256") != digest_of(stored.get("content")):
        raise DataError(f"{folder / _RECORD}: has changed since it was written.")
    path = folder / _TENSORS
    if not path.is_file() or sha256_of(path) != stored["content"]["tensors_sha256"]:
        raise DataError(f"{path}: is missing, cut short or changed.")
    return stored["content"]


def load(folder: Path) -> Checkpoint:
    """Read a checkpoint that `verify` has passed."""
    groups: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "ledger": {}, "best": {}}
    for path, tensor in load_file(folder / _TENSORS).items():
        group, _, name = path.partition("/")
        groups[group][name] = tensor
    return Checkpoint(read_record(folder / _RECORD, "checkpoint")["content"], groups)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failed write."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        full = getattr(error, "errno", None) == errno.ENOSPC or "No space" in str(error)
        raise TrainingError(
            f"{path}: cannot be written ({'the disk is full' if full else error}). Earlier "
            "checkpoints are whole: make room, and the same command carries on from the last."
        ) from error


class Checkpoints:
    """The checkpoints of one run. Their names carry the resume digest, so none is mistaken."""

    def __init__(self, run_folder: Path, digest: str, keep: int, resume_from: Path | None) -> None:
        self._folder, self._tag, self._keep = run_folder / "checkpoints", digest[:12], keep
        self._resume_from = resume_from
        self._unfinished = self._folder / f".unfinished-{self._tag}"

    def _own(self) -> list[Path]:
        return sorted(self._folder.glob(f"step-*-{self._tag}"))

    def begin(self) -> Path | None:
        """Return the verified checkpoint to carry on from, if any, and say why or why not."""
        if self._unfinished.exists():
            for folder in reversed(self._own()):
                try:
                    verify(folder)
                    return folder
                except DataError as error:
                    warn(f"passing over the damaged checkpoint {folder.name}: {error}")
                    remove_folder(folder)
            reason = "the unfinished run has no usable checkpoint"
        elif self._own():
            reason = "the last run finished, so this is a rerun"
            for folder in self._own():
                remove_folder(folder)
        elif any(self._folder.glob("step-*")):
            reason = "the checkpoints here belong to other settings, data or code"
        else:
            reason = "there is no checkpoint"
        write_text(self._unfinished, "")
        if self._resume_from:
            verify(self._resume_from)
            return self._resume_from
        say(f"starting at step 0: {reason}")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        path = self._folder / f"step-{checkpoint.step:08}-{self._tag}"
        tensors = {
            f"{group}/{name}": tensor
            for group, members in checkpoint.tensors.items()
            for name, tensor in members.items()
        }
        with writing(path), replacing_folder(path) as fresh:
            save_file(tensors, fresh / _TENSORS)
            content = checkpoint.record | {"tensors_sha256": sha256_of(fresh / _TENSORS)}
            content = json.loads(json.dumps(content))  # As it will be read: all keys become text.
            record = {"sha256": digest_of(content), "content": content}
            write_record(fresh / _RECORD, "checkpoint", record)
        for old in self._own()[: -self._keep]:
            remove_folder(old)

    def finish(self) -> None:
        """Clear away what other settings and killed jobs left, and mark the run as finished."""
        kept = {path.resolve() for path in (*self._own(), self._resume_from) if path}
        for path in (*self._folder.glob("step-*"), *self._folder.glob(".step-*")):
            if path.resolve() not in kept:
                remove_folder(path)
        for marker in self._folder.glob(".unfinished-*"):
            marker.unlink()
