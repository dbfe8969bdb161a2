"""What a launcher and its ranks tell each other, so that a job goes on after a rank has died."""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from everyrank.utils.errors import TrainingError
from everyrank.utils.storage import Record

VARIABLE = "EVERYRANK_JOB"
_MOST_WITHOUT_PROGRESS = 3


@dataclass(frozen=True)
class JobNotes:
    """A temporary folder on each machine, which lasts over all restarts of one job."""

    folder: Path

    @classmethod
    def of_this_job(cls) -> "JobNotes | None":
        """None under a launcher other than ours."""
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def _append(self, name: str, value: object) -> None:
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def _read(self, name: str) -> list:
        path = self.folder / name
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def note_saved(self, step: int) -> None:
        self._append("saved", step)

    def newest_saved(self) -> int:
        return max(self._read("saved"), default=0)

    def note_restart(self, cause: str) -> str:
        """Return a line for the log."""
        self._append("restarts", {"time": time.time(), "cause": cause})
        return f"{cause}, so the ranks start again from the newest checkpoint"

    def restarts(self) -> list[Record]:
        return self._read("restarts")

    def set_stop(self, wanted: bool) -> None:
        if wanted:
            (self.folder / "stop").touch()
        else:
            (self.folder / "stop").unlink(missing_ok=True)

    def wants_stop(self) -> bool:
        """Whether the ranks are to save after this step, so that others can join."""
        return (self.folder / "stop").exists()

    def has_changed(self, label: str, digest: str) -> bool:
        """Whether a restart finds other settings, code or data than the job began with."""
        self._append("digests", [label, digest])
        first = next(earlier for run, earlier in self._read("digests") if run == label)
        return first != digest and bool(self.restarts())


def killed(rank: int, status: int) -> str:
    return f"rank {rank} was killed by {signal.Signals(-status).name}"


class RestartLimit:
    def __init__(self, notes: JobNotes) -> None:
        self._notes, self._step, self._failures = notes, 0, 0

    def count(self, cause: str) -> None:
        """Raise once the ranks keep dying before they save a new step."""
        step, before = self._notes.newest_saved(), self._step
        self._step, self._failures = step, 0 if step > before else self._failures + 1
        if self._failures >= _MOST_WITHOUT_PROGRESS:
            advice = "Look for its cause above."
            if "SIGKILL" in cause:
                advice = "If memory ran out, lower micro_batch or raise resources.memory_mb."
            raise TrainingError(
                f"{cause}, and {self._failures} starts in a row have not got past step {step}. "
                f"{advice} The same command resumes from the newest checkpoint."
            )
