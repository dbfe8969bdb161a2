"""`everyrank keep`: lets stored work stand after a change of settings, code or inputs."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from everyrank.study.provenance import Recipe
from everyrank.study.run_folder import RunFolder, tag_of
from everyrank.study.schema import Run
from everyrank.study.state import StudyState, is_whole, kept_use
from everyrank.utils.errors import bullets
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record


@dataclass(frozen=True)
class Outdated:
    """A finished run or an unfinished one's checkpoint, made by another recipe than the study's."""

    record: Record
    changes: list[str]

    @property
    def is_finished(self) -> bool:
        return "weights_sha256" in self.record


def outdated_work(state: StudyState, run: Run) -> Outdated | None:
    """Return the stored work that is closest to the study, and of equals the newest."""
    folder, recipe = RunFolder(run.folder), state.recipe(run)
    result = folder.result()
    if result and kept_use(folder, result, recipe):
        return None
    stored: list[Record] = []
    kept = {
        use["checkpoints"] for use in folder.kept() if use["resumes_as"] == recipe.resume_digest
    }
    for tag, record in folder.newest_checkpoints().items():
        if tag in kept:
            return None
        is_of_result = result and tag == tag_of(result["resume_digest"])
        then = Recipe.recorded(record, run.settings)
        needs_keeping = then.resume_digest != recipe.resume_digest
        is_unfinished = not (is_of_result or folder.has_published(tag))
        if needs_keeping and is_unfinished and not recipe.bars_resuming(then, run.settings):
            stored.append(record)
    if result and is_whole(run.folder, result, state.digests.checksum):
        stored.append(result)
    provenance = state.provenance(run)
    found = [
        Outdated(record, recipe.changes_since(Recipe.recorded(record, run.settings)))
        for record in stored
        if provenance is None or provenance.has_materials_of(record)
    ]
    found.sort(key=lambda work: work.record.get("time", 0), reverse=True)
    closest = min(found, key=lambda work: len(work.changes), default=None)
    return closest if closest and closest.changes else None


def keep(state: StudyState, runs: Sequence[Run]) -> None:
    outdated = [(run, work) for run in runs if (work := outdated_work(state, run))]
    for run, work in outdated:
        recipe = state.recipe(run)
        RunFolder(run.folder).add_kept(
            {
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "changes": work.changes,
                "result": work.record["digest"] if work.is_finished else None,
                "as": recipe.digest,
                "checkpoints": tag_of(work.record["resume_digest"]),
                "resumes_as": recipe.resume_digest,
            }
        )
        what = "its result" if work.is_finished else f"its checkpoint of step {work.record['step']}"
        echo(f"{run.label}: keeping {what}, in spite of:{bullets(work.changes)}")
    if not outdated:
        echo("Nothing to keep: no stored run differs from the study in settings, code or inputs.")


def keep_command(files: Sequence[object], overrides: Record, experiments: Sequence[str]) -> str:
    given = ["--overrides", json.dumps(overrides, default=str)] if overrides else []
    return shlex.join(["everyrank", "keep", *map(str, files), *given, "--only", *experiments])
