"""The jobs of a study that need no ranks: sharding, and what follows training."""

from pathlib import Path

from everyrank.errors import DataError, StudyError, suggest
from everyrank.own_code import load_reference
from everyrank.progress import say
from everyrank.sources.sharding import write_dataset
from everyrank.storage import replacing_folder, write_record
from everyrank.study.digests import Digests
from everyrank.study.schema import Run, Study
from everyrank.study.state import FOLLOW_UP, StudyState


def shard_dataset(study: Study, name: str, cores: int = 1) -> None:
    dataset = study.dataset(name)
    if isinstance(dataset.origin, Path) and not dataset.origin.exists():
        raise DataError(
            f"{dataset.origin.absolute()} does not exist. Correct the source of {name}."
        )
    if dataset.is_read_in_place:
        say(f"{name}: existing shards are read in place; there is nothing to write")
    else:
        write_dataset(dataset, study.layout.data(name), Digests(study).dataset(name), cores)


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
