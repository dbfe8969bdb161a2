"""The files by which a run's folder says how far the run has come."""

import fcntl
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from everyrank.data.mixtures import read_dataset, with_fingerprint
from everyrank.data.shards.manifest import DATASET, fold_folder
from everyrank.study.layout import Layout
from everyrank.tasks.settings import WEIGHTS
from everyrank.utils.errors import DataError, Unreadable
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, read_record, record_if_any, write_record, write_text

RESULT = "result.json"
PROGRESS = "progress.json"
LOCK = ".lock"
CHECKPOINT = "checkpoint.json"
TEST_PREDICTIONS = "test_predictions.csv"
TRAINED_ON = "trained_on.npz"
ALSO_TESTED = "also_tested"
OTHER_WEIGHTS = ("best", "ema")
"""The subfolders in which a run may have exported further weights."""
Rerun = Literal["requested", "begun", "on other ranks"]
"""The first two are of a forced rerun. The last follows from a change such as `world_size`."""


def has_diverged(result: Record | None) -> bool:
    """Such a trial of a search has a result with its settings and steps, but no weights."""
    return bool(result and result.get("status") == "diverged")


def tag_of(resume_digest: str) -> str:
    """Return what the names of a run's checkpoints end with, so that none is mistaken."""
    return resume_digest[:12]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def holding(cls, weights_folder: Path) -> "RunFolder | None":
        """Return the finished run whose folder this is, or whose `best/` or `ema/`."""
        path = weights_folder.resolve()
        places = [path, path.parent] if path.name in OTHER_WEIGHTS else [path]
        return next((cls(place) for place in places if (place / RESULT).is_file()), None)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def elastic(self) -> Path:
        """It is there while an elastic job runs."""
        return self.path / ".elastic"

    @property
    def rendezvous(self) -> Path:
        """Has the address at which others join."""
        return self.elastic / "rendezvous.json"

    @property
    def admission(self) -> Path:
        """Has what they must have in common with the job."""
        return self.elastic / "admission.json"

    @property
    def home(self) -> Path:
        """`runs/EXPERIMENT/RUN` in the results folder, also for a result in the store."""
        path = self.path.resolve()
        if path.parts[-5:-3] in (("store", "runs"), ("store", "trials")):
            return path.parents[4].joinpath(*path.parts[-4:-1])
        return path

    @property
    def store(self) -> Path:
        """Has a folder for each result that this run has had."""
        return self.path.parent.parent.parent.joinpath("store", *self.path.parts[-3:])

    def stored(self) -> list["RunFolder"]:
        """Return those, the newest first."""
        records = sorted(self.store.glob(f"[!.]*/{RESULT}"), key=lambda p: -p.stat().st_mtime_ns)
        return [RunFolder(path.parent) for path in records]

    def result_files(self) -> list[str]:
        """Return the names of the result's files that are there, `result.json` first."""
        if (result := self.result()) is None:
            return []
        own = (DATASET, "steps.json", "rank*.json", TEST_PREDICTIONS)
        found = [path for pattern in own for path in self.path.glob(pattern)]
        if "files" in result:
            found += [self.path / name for name in result["files"]]
        else:  # The first two releases list none.
            found += [p for p in self.path.glob("[!.]*") if p.name not in (PROGRESS, "kept.json")]
            found += [path for name in OTHER_WEIGHTS for path in (self.path / name).rglob("*")]
        names = (path.relative_to(self.path).as_posix() for path in found if path.is_file())
        return list(dict.fromkeys([RESULT, *names]))

    def has_files_of(self, other: "RunFolder") -> bool:
        return set(self.result_files()) >= set(other.result_files())

    def is_locked(self) -> bool:
        """A training job holds this lock. One that is asking for it waits, so trying is safe."""
        try:
            with (self.path / LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return False  # No such file, or a file system without locks.
        return False

    def result(self) -> Record | None:
        return record_if_any(self.path / RESULT, "result")

    def dataset(self) -> Record | None:
        """Return the record of the data that the run trained on, if it can be found."""
        return self.dataset_of(result) if (result := self.result()) else None

    def dataset_of(self, record: Record) -> Record | None:
        """The same for a result or a checkpoint. Only a finished run has a copy of its own."""
        own = record_if_any(self.path / DATASET, "dataset")
        if own and own["fingerprint"] == record["data_fingerprint"]:
            return own
        folder = self.shards_of(record)
        return read_dataset(folder, record["settings"]["dataset"]) if folder else None

    def shards_of(self, record: Record) -> Path | None:
        """Return the folder of the shards that a result or checkpoint was trained on, if any.

        Look where it is if the results folder has moved, and where it was.
        """
        layout, settings = Layout(self.home.parent.parent.parent), record["settings"]
        dataset = settings["dataset"]
        places = self.places_of(record["data"], record) if "data" in record else []
        for data in (layout.data(""), *layout.store.glob("data/*")):
            is_one = isinstance(dataset, str)
            places.append(fold_folder(data / dataset, settings.get("fold")) if is_one else data)
        wanted = record["data_fingerprint"]
        return next(filter(None, (with_fingerprint(p, dataset, wanted) for p in places)), None)

    def places_of(self, recorded: str, result: Record) -> list[Path]:
        """Return where a recorded path is if it has moved along with the run, and where it was."""
        relative = os.path.relpath(recorded, result["output_dir"])
        return [Path(os.path.normpath(self.home / relative)), Path(recorded)]

    def weights_like(self, recorded: str, result: Record) -> list[Path]:
        """Return those places of another run's weights, and of its other results in the store."""
        places = self.places_of(recorded, result)
        for path in list(places):
            if (run := RunFolder.holding(path.parent)) and run.home == run.path:
                inside = path.resolve().relative_to(run.path)
                places += [stored.path / inside for stored in run.stored()]
        return places

    def damaged_files(self, result: Record, checksum: Callable[[Path], str]) -> list[str]:
        """Return the files of a finished run that are missing, or not as it has written them."""
        if has_diverged(result):
            return []
        # Results of the first two releases list no files, and have only the weights' checksum.
        has = {"best": "best_step" in result["metrics"], "ema": result["settings"].get("ema")}
        others = {f"{name}/{WEIGHTS}": None for name in OTHER_WEIGHTS if has[name]}
        files = {WEIGHTS: result["weights_sha256"], "steps.json": None}
        return [
            name
            for name, sha256 in (files | result.get("files", others)).items()
            if not (self.path / name).is_file() or (sha256 and sha256 != checksum(self.path / name))
        ]

    def checkpoints_tagged(self, tag: str = "*") -> list[Path]:
        """Return them in the order of their steps."""
        return sorted(self.checkpoints.glob(f"step-*-{tag}"))

    def newest_checkpoints(self) -> dict[str, Record]:
        """Return, by tag, the record of the newest checkpoint whose record can be read."""
        newest: dict[str, Record] = {}
        for folder in reversed(self.checkpoints_tagged()):
            _, step, tag = folder.name.split("-", 2)
            if tag in newest or not step.isdigit():
                continue
            try:
                content = read_record(folder / CHECKPOINT, "checkpoint")["content"]
                newest[tag] = content | {"step": int(step)}
            except Unreadable:
                raise
            except DataError as error:
                echo(f"passing over a checkpoint: {error}")
        return newest

    def has_published(self, tag: str) -> bool:
        """A last checkpoint alone does not tell: the export may have failed."""
        return (self.checkpoints / f"published-{tag}").exists()

    def set_published(self, tag: str, published: bool) -> None:
        if published:
            write_text(self.checkpoints / f"published-{tag}", "")
        else:
            (self.checkpoints / f"published-{tag}").unlink(missing_ok=True)

    def kept(self) -> list[Record]:
        """Return each use of `everyrank keep` that may still matter."""
        return (record_if_any(self.path / "kept.json", "kept") or {}).get("uses", [])

    def add_kept(self, use: Record) -> None:
        write_record(self.path / "kept.json", "kept", {"uses": [*self.kept(), use]})

    def forget_kept(self) -> None:
        """Forget the uses whose checkpoints are gone."""
        if uses := [use for use in self.kept() if self.checkpoints_tagged(use["checkpoints"])]:
            write_record(self.path / "kept.json", "kept", {"uses": uses})
        else:
            (self.path / "kept.json").unlink(missing_ok=True)

    def rerun(self) -> str | None:
        """Return how far a rerun from step 0 has come. A retry must not start it over again."""
        marker = self.checkpoints / "rerun"
        return marker.read_text() if marker.exists() else None

    def request_rerun(self, request: str) -> None:
        """Each request counts once, so that a cluster's retry of a forced job resumes it."""
        marker = self.checkpoints / "rerun-request"
        if not (marker.exists() and marker.read_text() == request):
            self.set_rerun("requested")
            write_text(marker, request)

    def set_rerun(self, state: Rerun | None) -> None:
        if state:
            write_text(self.checkpoints / "rerun", state)
        else:
            (self.checkpoints / "rerun").unlink(missing_ok=True)
