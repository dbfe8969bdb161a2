"""Runs a stored run again, elsewhere on disk, and compares the two."""

import tempfile
from pathlib import Path

from everyrank.cli.reproduce import explain, replay
from everyrank.data.shards.manifest import DATASET
from everyrank.data.sources.registry import kind_named
from everyrank.study.code import code_digests
from everyrank.study.digests import content_digest
from everyrank.study.portability import refuse_unportable
from everyrank.study.provenance import Provenance, Recipe, starting_point
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run
from everyrank.study.state import code_of
from everyrank.tasks.registry import task_named
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.errors import DataError, StudyError, TrainingError
from everyrank.utils.installation import SCRIPTS
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, read_record, sha256_of
from everyrank.workflow.launch.gpus import most_for_one_job, ranks_that_fit
from everyrank.workflow.launch.launcher import launch
from everyrank.workflow.launch.rank import restart_pinned


def _find_data(folder: Path, result: Record, scratch: Path) -> Path:
    """Return shards with the run's fingerprint if there are any, or else shard its source anew."""
    if data := RunFolder(folder).shards_of(result):
        return data
    from everyrank.data.sources.sharding import write_dataset

    dataset = kind_named(result["dataset"]["kind"]).model_validate(result["dataset"])
    if isinstance(dataset.origin, Path) and not dataset.origin.exists():
        raise DataError(
            f"{folder}: neither its shards ({result['data']}) nor their source ({dataset.source}) "
            "are here. Restore one of them."
        )
    write_dataset(dataset, scratch / "data")
    return scratch / "data"


def _settings_of(result: Record) -> Experiment:
    schema = task_named(result["settings"]["task"])
    return schema.model_validate(schema.as_recorded(result["settings"]))


def _find_starting_weights(folder: Path, result: Record, settings: Experiment) -> Path | None:
    """Look where they were, and where they are if they have moved with the run or the study."""
    if not result["starting_weights"]:
        return None
    recorded = Path(result["starting_weights"])
    places = RunFolder(folder).places_of(str(recorded), result)
    places += [settings.init_from, settings.init_from / WEIGHTS] if settings.init_from else []
    for path in filter(Path.is_file, map(Path.resolve, places)):
        if starting_point(settings, path, sha256_of) == result["starting_point"]:
            return path
    raise DataError(
        f"{folder}: started from the weights in {recorded}, which are gone or have changed. "
        "Restore them there, or beside the run as they lay."
    )


def train_again(folder: Path, data: Path, target: Path, from_step: int | None = None) -> None:
    """One rank's part of the second run."""
    result = read_record(folder / "result.json", "result")
    settings, stop_after = _settings_of(result), None
    if settings.portable:
        restart_pinned()
    from everyrank.train.job import Job, train

    weights = _find_starting_weights(folder, result, settings)
    if from_step is not None:
        pair = replay.find_pair(folder, result, from_step)
        settings = settings.model_copy(update={"resume_from": pair.start})
        stop_after = pair.to_step

    def find_provenance() -> Provenance:
        inputs = {str(path): content_digest(path, sha256_of) for path in settings.inputs}
        return Provenance(
            Recipe.of(settings, code_digests(*code_of(settings)), inputs),
            read_record(data / DATASET, "dataset")["fingerprint"],
            starting_point(settings, weights, sha256_of),
            result.get("revisions", {}),
        )

    run = Run(result["experiment"], result["run"], settings, {}, target)
    commits = result.get("hub_commits", {})
    train(Job(run, data, weights, find_provenance, stop_after=stop_after, hub_commits=commits))


def _refuse_before_launch(folder: Path, result: Record, keep: Path | None) -> None:
    settings, weights = _settings_of(result), folder / WEIGHTS
    if weights.exists() and sha256_of(weights) != result["weights_sha256"]:
        raise DataError(f"{weights}: does not have the hash in its result.json. Restore it.")
    if keep and keep.exists() and any(keep.iterdir()):
        raise DataError(f"{keep}: is not empty. Give --keep a new folder.")
    _find_starting_weights(folder, result, settings)
    try:
        refuse_unportable(settings)
    except StudyError as error:
        raise StudyError(f"{folder}: cannot be reproduced here: {error}") from error


def _recorded_ranks(result: Record) -> int:
    settings, ranks = result["settings"], result["world_size"]
    if settings["device"] == "cuda":
        return ranks_that_fit(ranks, settings["tensor_parallel"], most_for_one_job())
    return ranks


def _compare_results(folder: Path, before: Record, target: Path) -> bool:
    after = read_record(target / "result.json", "result")
    for when, result in (("recorded", before), ("now", after)):
        echo(f"{when:>8}: {result['weights_sha256']} (world size {result['world_size']})")
    if before["weights_sha256"] == after["weights_sha256"]:
        echo("The weights are the same, bit for bit.")
        return True
    then, now = (read_record(run / "steps.json", "steps")["steps"] for run in (folder, target))
    steps = explain.paired(then, now)
    echo(f"The weights differ. {explain.closeness_of_steps(steps)}")
    if len(then) != len(now):
        echo(f"There are records of {len(then)} steps then, and of {len(now)} now.")
    echo(explain.closeness_of_metrics(before["metrics"], after["metrics"]))
    echo(explain.causes(before, after, steps))
    return False


def reproduce(
    folder: Path,
    world_size: int | None = None,
    keep: Path | None = None,
    from_step: int | None = None,
) -> bool:
    """Return whether the second run ends with the recorded weights, or the next checkpoint."""
    before = read_record(folder / "result.json", "result")
    pair = None if from_step is None else replay.find_pair(folder, before, from_step)
    _refuse_before_launch(folder, before, keep)
    if pair:
        replay.verify_pair(pair)
    with tempfile.TemporaryDirectory(prefix="everyrank-") as temporary:
        target = keep or Path(temporary) / "run"
        folders = [folder, _find_data(folder, before, Path(temporary)), target]
        if pair:
            command = [SCRIPTS / "replay.py", *folders, pair.from_step]
        else:
            command = [SCRIPTS / "train_again.py", *folders]
        ranks = world_size or _recorded_ranks(before)
        if launch(list(map(str, command)), ranks, before["settings"]["device"]):
            raise TrainingError(f"{folder}: the second run failed; its error is above.")
        if pair:
            return replay.compare_ends(folder, pair, target)
        return _compare_results(folder, before, target)
