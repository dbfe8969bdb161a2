"""The jobs of a study that come before and after training: sharding, the audit, and follow-ups."""

from pathlib import Path

from everyrank.data.sources.parts import Part
from everyrank.data.sources.sharding import write_dataset, write_part
from everyrank.study.digests import Digests
from everyrank.study.schema import Run, Study
from everyrank.study.state import FOLLOW_UP, StudyState
from everyrank.utils.errors import DataError, ShardError, StudyError, suggest
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, replacing_folder, write_record
from everyrank.utils.user_code import load_reference


def shard_dataset(study: Study, name: str, cores: int = 1, part: Part | None = None) -> None:
    dataset, folder = study.dataset(name), study.layout.data(name)
    if isinstance(dataset.origin, Path) and not dataset.origin.exists():
        raise DataError(
            f"{dataset.origin.absolute()} does not exist. Correct the source of {name}."
        )
    if dataset.is_read_in_place:
        echo(f"{name}: existing shards are read in place; there is nothing to write")
    elif part:
        write_part(dataset, folder, Digests(study).dataset(name), part, cores)
    else:
        digests = Digests(study)
        write_dataset(dataset, folder, digests.dataset(name), cores)
        digests.save()  # Or a run outside the pipeline would hash the whole source again.


def shard_if_needed(study: Study, run: Run) -> None:
    state = StudyState(study)
    for name in run.settings.dataset_names:
        if state.dataset(name) is None:
            shard_dataset(study, name)


def audit(study: Study, name: str) -> Record | None:
    """Run this rank's part. Rank 0 stores and returns the record, or raises on any fault."""
    from everyrank.data.audit.job import audit_dataset  # Late: it imports torch.

    if (found := audit_dataset(study.dataset(name), study.layout.data(name))) is None:
        return None
    record, faults = found
    record = {"digest": Digests(study).audit(name)} | record
    write_record(study.layout.audit(name), "audit", record)
    if faults:
        raise ShardError(f"the audit of {name} failed:{faults}")
    return record


def follow_up(study: Study, run: Run, name: str) -> None:
    jobs = run.settings.follow_ups()
    if name not in jobs:
        advice = f"; {suggest(name, jobs)}" if jobs else ""
        raise StudyError(f"{run.label} has no job '{name}' that follows training{advice}")
    digest = StudyState(study).follow_up_digest(run, name)
    if digest is None:
        raise DataError(f"{run.folder}: has no result for the study as it stands. Train it first.")
    job = jobs[name]
    with replacing_folder(run.folder / job.folder) as fresh:
        load_reference(run.settings.locate(job.function))(run.settings, run.folder, fresh)
        write_record(fresh / FOLLOW_UP, "follow-up", {"digest": digest})
