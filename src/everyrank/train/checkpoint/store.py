"""Which of a run's checkpoints to resume from, and which may go.

A checkpoint is deleted only once a newer one has been written and verified.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from everyrank.study.provenance import Provenance
from everyrank.study.run_folder import RunFolder, tag_of
from everyrank.study.saved_run import SavedRun
from everyrank.tasks.settings import Experiment
from everyrank.train.checkpoint import files as checkpoints
from everyrank.train.checkpoint.files import Checkpoint, HistoryLog, step_of
from everyrank.train.checkpoint.remote import RemoteCheckpoints
from everyrank.utils.errors import DataError, Unreadable
from everyrank.utils.findings.running import DAMAGED_CHECKPOINT
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, remove_folder

_LOCK_WITHIN_S = 30


class CheckpointStore:
    """Only rank 0 uses it, but for `save_for_the_dead`."""

    def __init__(
        self, folder: RunFolder, provenance: Provenance, settings: Experiment, steps: int
    ) -> None:
        self.stable_until = (
            0 if settings.depends_on_length() else settings.schedule.stable_until(steps)
        )
        """The last step that this run shares with any longer one."""
        self._steps = steps
        self._folder, self._provenance, self._settings = folder, provenance, settings
        self._tag = tag_of(provenance.resume_digest)
        self._replaced = folder.result()
        self._set_aside = folder.checkpoints / "before-rerun"
        self.incoming = folder.checkpoints / ".step-parts"
        """Where ranks write their pieces of the next checkpoint."""
        self._work = SavedRun(folder, settings, provenance.config)
        self.log = HistoryLog(self._log_of(self._tag))
        self._unchecked = folder.checkpoints / "unchecked"
        self._lock = FileLock(folder.path / ".checkpoints.lock")
        self._remote: RemoteCheckpoints | None = None

    @cached_property
    def _resumable(self) -> dict[str, Record | None]:
        """The tags of an earlier release, or that `everyrank keep` has allowed, with that use."""
        records = self._work.checkpoints
        return {
            tag: use
            for tag, use in self._work.resumable().items()
            if self._provenance.has_data_and_initial_weights_of(
                records.get(tag) or self._replaced or {}
            )
        }

    def _log_of(self, tag: str) -> Path:
        return self._folder.checkpoints / f"history-{tag}.jsonl"

    def _candidates(self) -> list[Path]:
        """Return this run's checkpoints and those that were kept for it, the newest last."""
        found = [
            p for tag in (*self._resumable, self._tag) for p in self._folder.checkpoints_tagged(tag)
        ]
        return sorted(dict.fromkeys(found), key=step_of)

    def _is_a_rerun(self) -> bool:
        """A finished run that is asked for on other ranks is trained there, not just relabelled."""
        result, state = self._replaced, self._folder.rerun()
        if state or result is None:
            return state == "requested"
        tag = tag_of(result["resume_digest"])
        on_one_path = tag == self._tag or tag in self._resumable
        return on_one_path and not self._work.is_up_to_date(result)

    def begin(self) -> tuple[Path | None, Record | None]:
        """Return the verified checkpoint to resume from, and the `keep` that allows it."""
        self._folder.checkpoints.mkdir(parents=True, exist_ok=True)
        with self._lock:  # A rank on another machine may still be saving.
            if address := self._settings.checkpoint_store:
                self._open_remote(address)
            found, kept = self._choose()
            if found and self._remote and found in self._folder.checkpoints_tagged(self._tag):
                self._remote.copy(found, self._folder.checkpoints_tagged(self._tag))
        return found, kept

    def _open_remote(self, address: str) -> None:
        folder, label = self._folder, "/".join(self._folder.path.parts[-2:])
        self._remove(list(folder.checkpoints.glob(".upload-*")))
        patience = self._settings.stall_timeout
        self._remote = RemoteCheckpoints(address, label, self._tag, folder.checkpoints, patience)
        if not (self._is_a_rerun() or folder.rerun()):
            newest = self._newest(checkpoints.verify)
            self._remote.fetch_newer(step_of(newest) if newest else 0, self._unchecked)

    def _choose(self) -> tuple[Path | None, Record | None]:
        if self._is_a_rerun():
            self._start_over()
            reason = "this is a rerun"
        elif found := self._newest(checkpoints.verify) or self._newest_without_its_log():
            return found, self._resumable.get(found.name.rpartition("-")[2])
        elif not self._settings.resume_from and (found := self._shared_with_another_length()):
            return found, None
        else:
            reason = self._why_none()
        if by_hand := self._settings.resume_from:
            checkpoints.verify(by_hand)
            return by_hand, None
        echo(f"starting at step 0: {reason}")
        return None, None

    def _start_over(self) -> None:
        self._set_aside.mkdir(exist_ok=True)
        logs = [self._log_of(tag) for tag in {*self._resumable, self._tag}]
        for path in (*self._candidates(), *filter(Path.exists, logs)):
            if path.is_dir():
                remove_folder(self._set_aside / path.name)
            path.replace(self._set_aside / path.name)
        self._folder.set_published(self._tag, False)
        self._folder.set_rerun("begun" if self._folder.rerun() else "on other ranks")

    def _shared_with_another_length(self) -> Path | None:
        """Return the newest checkpoint that this run would have written too."""
        tags, last = self._work.of_other_lengths(), min(self.stable_until, self._steps - 1)
        found = (path for tag in tags for path in self._folder.checkpoints_tagged(tag))
        for folder in sorted((p for p in found if step_of(p) <= last), key=step_of, reverse=True):
            if self._newest(checkpoints.verify, [folder]) and checkpoints.is_shared(folder):
                return folder
        return None

    def _newest(
        self, verify: Callable[[Path], Record], among: list[Path] | None = None
    ) -> Path | None:
        for folder in reversed(among or self._candidates()):
            try:
                record = verify(folder)
            except Unreadable:
                raise
            except DataError as error:
                DAMAGED_CHECKPOINT.report(
                    f"passing over the damaged checkpoint {folder.name}: {error}"
                )
                continue
            if self._provenance.has_data_and_initial_weights_of(record):
                return folder
        return None

    def _newest_without_its_log(self) -> Path | None:
        """All checkpoints share the start of the log. Damage there must not cost the weights."""
        found = self._newest(checkpoints.verify_own_files)
        if found and (log := self._log_of(found.name.rpartition("-")[2])).exists():
            log.replace(log.with_suffix(".damaged"))
        return found

    def _why_none(self) -> str:
        others = [r for tag, r in self._folder.newest_checkpoints().items() if tag != self._tag]
        if not others:
            return "there is no whole checkpoint"
        changes = [self._work.changes_since(record, to_resume=True) for record in others]
        fewest = min(changes, key=len)
        closest = "; ".join(fewest) or "the data, the first weights or a model in uses"
        return f"the checkpoints here belong to other settings, data or code ({closest})"

    def save(self, checkpoint: Checkpoint) -> None:
        step, checked = checkpoint.history.step, checkpoint.history.checked_step
        path = self._folder.checkpoints / f"step-{step:08}-{self._tag}"
        with self._lock:
            checkpoints.save(path, checkpoint, self.log)
            checkpoints.verify_own_files(path)
            own = [p for p in self._folder.checkpoints_tagged(self._tag) if step_of(p) <= step]
            # A longer run would resume from the first of these, and a faulty one from the second.
            spared = [p for p in own if step_of(p) == self.stable_until]
            spared += [p for p in own if step_of(p) <= (checked or 0)][-1:]
            for old in own[: -self._settings.keep_checkpoints]:
                if old not in spared:
                    remove_folder(old)
            if self._remote:
                self._remote.copy(path, self._folder.checkpoints_tagged(self._tag))

    def save_for_the_dead(self, step: int, last_saved: int, make: Callable[[], Checkpoint]) -> bool:
        """Any rank that has outlived another may call this. The first to come saves its state."""
        # A rank that froze within a save keeps the lock until torchrun kills it, after our exit.
        with self._lock.acquire(timeout=_LOCK_WITHIN_S):
            newest = self._newest(checkpoints.verify)
            if newest and (step_of(newest) >= step or step_of(newest) > last_saved):
                return False
            self.log = HistoryLog(self._log_of(self._tag))
            if newest:
                self.log.resume_from(newest, checkpoints.load(newest))
            self.save(make())
        return True

    def distrust_after(self, step: int) -> str:
        """Set aside the checkpoints of later steps, and say where the run will resume."""
        self._unchecked.mkdir(exist_ok=True)
        for path in self._folder.checkpoints_tagged(self._tag):
            if step_of(path) > step:
                remove_folder(self._unchecked / path.name)
                path.rename(self._unchecked / path.name)
        newest = self._newest(checkpoints.verify)
        start = "the store's last checked copy, if any" if self._remote and step else "step 0"
        start = f"{newest}, the last checkpoint that was checked" if newest else start
        found = f"The same command resumes from {start}. Later ones are now in {self._unchecked}."
        return found + (self._remote.remove_after(step) if self._remote else "")

    def wait_for_uploads(self) -> None:
        if self._remote:
            self._remote.close()

    def finish(self) -> None:
        """Clear away what this run has superseded. Unfinished runs of other settings stay.

        So does the last checkpoint of the result that this one replaces: if the change is undone,
        that result comes back without training.
        """
        replaced = self._replaced and tag_of(self._replaced["resume_digest"])
        self._folder.set_published(self._tag, True)
        for tag in self._folder.newest_checkpoints():
            if tag == self._tag:
                continue
            found = self._folder.checkpoints_tagged(tag)
            if tag == replaced:
                self._remove(found[:-1])
                self._folder.set_published(tag, True)
            elif tag in self._resumable:  # If it was the last step's, this job has written none.
                self._remove(found if self._folder.checkpoints_tagged(self._tag) else found[:-1])
            elif self._folder.has_published(tag):
                self._remove(found)
            else:
                echo(f"{found[-1]}: is of an unfinished run with other settings, data or code")
            if not self._folder.checkpoints_tagged(tag):
                self._log_of(tag).unlink(missing_ok=True)
                self._folder.set_published(tag, False)
        self._remove([self._set_aside, self._unchecked, *self._folder.checkpoints.glob(".step-*")])
        self._folder.set_rerun(None)
        self._folder.forget_kept()

    def _remove(self, folders: list[Path]) -> None:
        by_hand = self._settings.resume_from
        for folder in folders:
            if not (by_hand and by_hand.resolve().is_relative_to(folder.resolve())):
                remove_folder(folder)
