"""Decides which of the results and checkpoints in a run's folder still count for the study."""

from dataclasses import dataclass
from functools import cached_property

from everyrank.study.provenance import RunConfig
from everyrank.study.run_folder import RunFolder, tag_of
from everyrank.tasks.settings import Experiment
from everyrank.utils.storage import Record


def is_of_length(change: str) -> bool:
    return change.startswith(("steps:", "epochs:"))


@dataclass
class SavedRun:
    """It compares configs, and not their digests, which may differ between releases.

    The data and the initial weights are for `Provenance` to compare.
    """

    folder: RunFolder
    settings: Experiment
    config: RunConfig

    @cached_property
    def checkpoints(self) -> dict[str, Record]:
        """The record of the newest checkpoint with each tag."""
        return self.folder.newest_checkpoints()

    def changes_since(self, record: Record, to_resume: bool = False) -> list[str]:
        now, then = self.config, RunConfig.recorded(record, self.settings)
        return now.to_resume().edits_since(then.to_resume()) if to_resume else now.edits_since(then)

    def _covers(self, use: Record, to_resume: bool) -> bool:
        """Whether the study is still what it was when `everyrank keep` was run."""
        return "recipe" in use and not self.changes_since(use["recipe"], to_resume)

    def kept_use(self, result: Record) -> Record | None:
        """Return the use of `everyrank keep` by which a result counts in spite of its changes."""
        uses = (use for use in self.folder.kept() if use["result"] == result["digest"])
        return next((use for use in uses if self._covers(use, False)), None)

    def is_up_to_date(self, result: Record) -> bool:
        return not self.changes_since(result) or bool(self.kept_use(result))

    def has_checkpoint_of(self, step: int) -> bool:
        newest = (self.checkpoints.get(tag) for tag in self.resumable())
        return any(record and record["step"] == step for record in newest)

    def of_other_lengths(self) -> list[str]:
        """Return the tags of the checkpoints whose runs differ from the study's only in length."""
        changes = {t: self.changes_since(r, to_resume=True) for t, r in self.checkpoints.items()}
        return [tag for tag, lines in changes.items() if lines and all(map(is_of_length, lines))]

    def resumable(self) -> dict[str, Record | None]:
        """Return the tags of the checkpoints to resume from, each with the `keep` that it needs."""
        records, found = dict(self.checkpoints), dict[str, Record | None]()
        if result := self.folder.result():
            records.setdefault(tag_of(result["resume_digest"]), result)
        for tag, record in records.items():
            uses = (use for use in self.folder.kept() if use["checkpoints"] == tag)
            if not self.changes_since(record, to_resume=True):
                found[tag] = None
            elif use := next((use for use in uses if self._covers(use, True)), None):
                found[tag] = use
        return found
