"""`everyrank keep`: marks stored runs as up to date, without training them again."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from everyrank.study import store
from everyrank.study.keys import Keys
from everyrank.study.provenance import RunConfig
from everyrank.study.run_folder import RunFolder, tag_of
from everyrank.study.saved_run import is_of_length
from everyrank.study.schema import Run
from everyrank.study.state import StudyState
from everyrank.utils.errors import bullets
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record


@dataclass(frozen=True)
class Outdated:
    """A finished run or an unfinished one's checkpoint, made by another config than the study's."""

    record: Record
    changes: list[str]

    @property
    def is_finished(self) -> bool:
        return "weights_sha256" in self.record

    @property
    def can_be_kept(self) -> bool:
        """A finished run of one length is never the run of another."""
        return not (self.is_finished and any(map(is_of_length, self.changes)))


def outdated_work(state: StudyState, run: Run) -> Outdated | None:
    """Return the stored work that is closest to the study, and of equals the newest."""
    work, provenance = state.saved_run(run), state.provenance(run)
    folder, config, result = work.folder, work.config, work.folder.result()
    resumable = work.resumable()
    if (result and work.kept_use(result)) or any(resumable.get(tag) for tag in work.checkpoints):
        return None
    stored: list[Record] = []
    for tag, record in work.checkpoints.items():
        is_of_result = result and tag == tag_of(result["resume_digest"])
        is_unfinished = not (is_of_result or folder.has_published(tag))
        is_barred = config.bars_resuming(RunConfig.recorded(record, run.settings), run.settings)
        if tag not in resumable and is_unfinished and not is_barred:
            stored.append(record)
    if result and not folder.damaged_files(result, state.digests.checksum):
        stored.append(result)
    found = [
        Outdated(record, work.changes_since(record))
        for record in stored
        if provenance is None or provenance.has_data_and_initial_weights_of(record)
    ]
    found.sort(key=lambda work: work.record.get("time", 0), reverse=True)
    closest = min(found, key=lambda work: len(work.changes), default=None)
    return closest if closest and closest.changes else None


def keep(state: StudyState, runs: Sequence[Run]) -> None:
    outdated = [(run, work) for run in runs if (work := outdated_work(state, run))]
    for run, work in outdated:
        if not work.can_be_kept:
            echo(f"{run.label}: cannot keep a result of another length:{bullets(work.changes)}")
            continue
        RunFolder(run.folder).add_kept(
            {
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "changes": work.changes,
                "result": work.record["digest"] if work.is_finished else None,
                "checkpoints": tag_of(work.record["resume_digest"]),
                "recipe": state.config(run).as_record(run.settings),
            }
        )
        state.forget(run)
        if state.result(run):
            store.save_run(RunFolder(run.folder), Keys(state).run(run))
        what = "its result" if work.is_finished else f"its checkpoint of step {work.record['step']}"
        echo(f"{run.label}: keeping {what}, in spite of:{bullets(work.changes)}")
    if not outdated:
        echo("Nothing to keep: no stored run differs from the study in settings, code or inputs.")


def keep_command(files: Sequence[object], overrides: Record, experiments: Sequence[str]) -> str:
    given = ["--overrides", json.dumps(overrides, default=str)] if overrides else []
    return shlex.join(["everyrank", "keep", *map(str, files), *given, "--only", *experiments])
