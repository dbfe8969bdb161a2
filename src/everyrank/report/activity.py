"""Whether a job is at work on a run, and how far it has come. Needs neither torch nor pandas."""

import json
import re
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from everyrank.study.layout import Layout
from everyrank.study.run_folder import PROGRESS, RunFolder, tag_of
from everyrank.utils.errors import DataError
from everyrank.utils.storage import Record, read_record

State = Literal["running", "starting", "stopped", "failed", "not run"]
# A job on another host counts as alive for this long after its last sign of life.
SILENCE_S = 600
# Between the launcher's first line and the run's lock lie the imports of torchrun and the ranks.
_STARTING_S = 180
_LOG_TAIL_BYTES = 1 << 16
_AN_ERROR = re.compile(rb"^error: |^(slurmstepd|srun): error", re.MULTILINE)


@dataclass(frozen=True)
class Activity:
    """What the last job did about a run, whatever result is stored for it."""

    state: State
    progress: Record | None
    """The content of `progress.json`."""

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "starting")


def activity_of(layout: Layout, experiment: str, name: str) -> Activity:
    folder, log = layout.run(experiment, name), layout.training_log(experiment, name)
    progress = _progress(folder / PROGRESS)
    said = _tail(log) if log else b""
    if b"finished, weights " in said:  # That job succeeded, even if the settings have changed.
        log, said = None, b""
    spoke_at = log.stat().st_mtime if log else 0.0
    if RunFolder(folder).is_locked():
        return Activity("running" if progress else "starting", progress)
    if _AN_ERROR.search(said) and not (progress and progress["time"] > spoke_at + 1):
        return Activity("failed", progress)
    # Some network file systems keep locks per machine, so another host's may not show here.
    is_elsewhere = progress and progress["host"] != socket.gethostname()
    if progress and is_elsewhere and time.time() - max(progress["time"], spoke_at) < SILENCE_S:
        return Activity("running", progress)
    has_trained_since = progress and said.count(b"\n") > 1
    if time.time() - spoke_at < _STARTING_S and not has_trained_since:
        return Activity("starting", progress)
    return Activity("stopped" if log or progress else "not run", progress)


def _progress(path: Path) -> Record | None:
    try:
        return read_record(path, "progress")
    except DataError:
        if path.exists():
            raise
        return None  # Not written yet, or just removed by a run that has finished.


def _tail(log: Path) -> bytes:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return file.read()


def history_so_far(folder: RunFolder, resume_digest: str) -> dict[str, list[Record]]:
    """Return an unfinished run's steps and evaluations, up to its last checkpoint."""
    history: dict[str, list[Record]] = {"steps": [], "evaluations": []}
    path = folder.checkpoints / f"history-{tag_of(resume_digest)}.jsonl"
    if not path.exists():
        return history
    *whole_lines, _being_written = path.read_bytes().split(b"\n")
    for line in whole_lines:
        try:
            news = json.loads(line)
        except ValueError as error:
            raise DataError(f"{path}: damaged JSON ({error}). Restore it, or delete it.") from error
        for name, entries in history.items():
            entries += news.get(name, [])
    return history
