"""`checkpoint_store`: copies of a run's checkpoints at an fsspec address."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from everyrank.data.sources.stores import open_store, reason
from everyrank.study.run_folder import CHECKPOINT
from everyrank.study.store import hard_link
from everyrank.train.checkpoint import files
from everyrank.utils.errors import DataError
from everyrank.utils.findings.running import DAMAGED_CHECKPOINT, STORE_BEHIND, STORE_FAILED
from everyrank.utils.progress import echo
from everyrank.utils.storage import read_record, remove_folder, scratch_folder, sha256_of

T = TypeVar("T")

_LOG = "history.jsonl"
_LIST_WITHIN_S = 60
_SECONDS_BETWEEN_TRIES = 10


def _within(seconds: float, work: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Wait for the work, and give up once `progress` has stood still for that long."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    # An executor's thread would keep the process alive while a store does not answer.
    before = progress()
    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], seconds).done:
        if (now := progress()) == before:
            raise TimeoutError(f"nothing has arrived for {seconds:g} s")
        before = now
    return outcome.result()


def _last_write_in(folder: Path) -> int:
    """Sizes would not do: s3fs gives a large file its full size first."""
    return max((path.stat().st_mtime_ns for path in folder.iterdir()), default=0)


class RemoteCheckpoints:
    """One thread uploads the newest checkpoint, so training never waits for the store."""

    def __init__(self, address: str, label: str, tag: str, local: Path, patience: float) -> None:
        self._address, self._label, self._tag = address, label, tag
        self._local, self._patience = local, patience
        self._changed = threading.Condition()
        self._waiting: tuple[Path, set[str], int] | None = None
        self._is_busy = self._is_closing = False
        self._error: str | None = None
        self._thread = threading.Thread(target=self._upload_all, daemon=True)

    def _open(self) -> tuple[Any, str]:
        store, path = open_store(self._address)
        return store, f"{path.rstrip('/')}/{self._label}"

    def _names(self, whole_only: bool = True) -> list[str]:
        """The record is written last, so a checkpoint that has one is whole."""
        store, root = self._open()
        found = (path.split("/")[-2:] for path in store.find(root))
        names = {folder for folder, file in found if file == CHECKPOINT or not whole_only}
        return sorted(n for n in names if n.startswith("step-") and n.endswith(f"-{self._tag}"))

    def fetch_newer(self, step: int, distrusted: Path) -> None:
        """Download the newest whole checkpoint after `step`, but none that lies in `distrusted`."""
        try:
            for name in reversed(_within(min(_LIST_WITHIN_S, self._patience), self._names)):
                is_wanted = files.step_of(Path(name)) > step and not (distrusted / name).exists()
                if is_wanted and self._download(name):
                    echo(f"fetched {name} from {self._address}")
                    return
        except Exception as error:  # Each store's library has errors of its own.
            STORE_BEHIND.report(
                f"{self._address} cannot be read ({reason(error)}), so the run goes on from step "
                f"{step}. If the store has a later one, stop and start again once it answers."
            )

    def _download(self, name: str) -> bool:
        store, root = self._open()
        with scratch_folder(self._local / ".step-download") as scratch:
            (folder := scratch / name).mkdir()

            def get_files() -> None:
                for path in store.find(f"{root}/{name}"):
                    store.get_file(path, str(folder / Path(path).name))

            _within(self._patience, get_files, lambda: _last_write_in(folder))
            try:
                log = folder.with_name(files.verify_own_files(folder)["log"]["name"])
                if (folder / _LOG).exists():
                    (folder / _LOG).rename(log)
                files.verify(folder)
            except DataError as error:
                DAMAGED_CHECKPOINT.report(f"passing over {name} in {self._address}: {error}")
                return False
            remove_folder(self._local / name)
            for path in sorted(scratch.iterdir()):  # The log comes first.
                path.replace(self._local / path.name)
        return True

    def copy(self, checkpoint: Path, kept: list[Path]) -> None:
        """Upload it soon. Of older ones, the store keeps `kept` and the last that was checked."""
        staged = self._local / f".upload-{checkpoint.name}"
        for path in checkpoint.iterdir():  # Links, since the checkpoint may be deleted meanwhile.
            hard_link(path, staged / path.name)
        record = read_record(checkpoint / CHECKPOINT, "checkpoint")["content"]
        if files.has_its_log(checkpoint, record):
            (staged / _LOG).write_bytes(files.logged(checkpoint, record))
        checked = record["history"].get("checked_step") or 0
        with self._changed:
            if self._waiting and self._waiting[0] != staged:
                remove_folder(self._waiting[0])
                STORE_BEHIND.report(f"{self._address} is behind, so it gets only some checkpoints.")
            self._waiting = (staged, {path.name for path in kept}, checked)
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()

    def _upload_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                assert self._waiting
                (staged, kept, checked), self._waiting = self._waiting, None
                self._is_busy, is_last_try = True, self._is_closing
            try:
                self._upload(staged, kept, checked)
                self._error = None
            except Exception as error:  # Each store's library has errors of its own.
                self._error = reason(error)
                STORE_BEHIND.report(f"{self._address} could not be written to, and is tried again.")
            with self._changed:
                if self._error and not is_last_try:
                    self._changed.wait_for(
                        lambda: self._waiting or self._is_closing, _SECONDS_BETWEEN_TRIES
                    )
                    self._waiting = self._waiting or (staged, kept, checked)
                if not self._waiting or self._waiting[0] != staged:
                    remove_folder(staged)
                self._is_busy = False
                self._changed.notify_all()

    def _upload(self, staged: Path, kept: set[str], checked: int) -> None:
        (store, root), name = self._open(), staged.name.removeprefix(".upload-")
        store.makedirs(f"{root}/{name}", exist_ok=True)
        for path in sorted(staged.iterdir(), key=lambda path: path.name == CHECKPOINT):
            store.put_file(str(path), target := f"{root}/{name}/{path.name}")
            with store.open(target, "rb") as file:
                checksum = hashlib.sha256()
                for block in iter(partial(file.read, 1 << 24), b""):
                    checksum.update(block)
            if checksum.hexdigest() != sha256_of(path):
                raise DataError(f"{path.name} came back changed")
        # A machine that began with an empty disk does not have that one itself.
        kept = kept.union([n for n in self._names() if files.step_of(Path(n)) <= checked][-1:])
        self._remove(lambda other: other < name and other not in kept)

    def _remove(self, is_unwanted: Callable[[str], bool]) -> None:
        store, root = self._open()
        for name in filter(is_unwanted, self._names(whole_only=False)):
            store.rm(f"{root}/{name}", recursive=True)

    def remove_after(self, step: int) -> str:
        """Return a sentence for the user if that has failed."""
        self.close()
        try:
            remove = partial(self._remove, lambda name: files.step_of(Path(name)) > step)
            _within(self._patience, remove)
        except Exception as error:  # Each store's library has errors of its own.
            return f" Delete the later ones in {self._address} yourself ({reason(error)})."
        return ""

    def close(self) -> None:
        """Wait for the newest checkpoint to arrive, and report it if it does not."""
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
            is_done = self._changed.wait_for(
                lambda: not (self._waiting or self._is_busy), self._patience
            )
        if cause := self._error or (not is_done and f"not done in {self._patience:g} s"):
            STORE_FAILED.report(
                f"the newest checkpoint has not reached {self._address} ({cause}). It is whole in "
                f"{self._local}. Check the address and the credentials."
            )
