"""Runs a stored run again, elsewhere on disk, and compares the two."""

import os
import tempfile
from pathlib import Path

from everyrank.errors import DataError, TrainingError, bullets
from everyrank.installation import SCRIPTS
from everyrank.launch.gpus import most_for_one_job, ranks_that_fit
from everyrank.launch.launcher import launch
from everyrank.progress import say
from everyrank.shards.manifest import DATASET
from everyrank.sources.registry import kind_named
from everyrank.storage import Record, differences, read_record, sha256_of
from everyrank.study.digests import code_digests, content_digest
from everyrank.study.provenance import Provenance, Recipe, starting_point
from everyrank.study.schema import Run
from everyrank.study.state import code_of
from everyrank.tasks.registry import task_named
from everyrank.tasks.settings import WEIGHTS, Experiment

_COMPARED = ("loss", "grad_norm", "lr")


def _find_data(folder: Path, result: Record, scratch: Path) -> Path:
    """Return shards with the run's fingerprint if there are any, or else shard its source anew."""
    name = result["settings"]["dataset"]
    for data in (folder.resolve().parent.parent.parent / "data" / name, Path(result["data"])):
        record = data / DATASET
        if record.exists() and (
            read_record(record, "dataset")["fingerprint"] == result["data_fingerprint"]
        ):
            return data
    from everyrank.sources.sharding import write_dataset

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
    places = [folder.resolve() / os.path.relpath(recorded, result["output_dir"]), recorded]
    places += [settings.init_from, settings.init_from / WEIGHTS] if settings.init_from else []
    for path in filter(Path.is_file, map(Path.resolve, places)):
        if starting_point(settings, path, sha256_of) == result["starting_point"]:
            return path
    raise DataError(
        f"{folder}: started from the weights in {recorded}, which are gone or have changed. "
        "Restore them there, or beside the run as they lay."
    )


def train_again(folder: Path, data: Path, target: Path) -> None:
    """One rank's part of the second run."""
    from everyrank.training.job import Job, train

    result = read_record(folder / "result.json", "result")
    settings = _settings_of(result)
    weights = _find_starting_weights(folder, result, settings)

    def find_provenance() -> Provenance:
        inputs = {str(path): content_digest(path, sha256_of) for path in settings.inputs}
        return Provenance(
            Recipe.of(settings, code_digests(*code_of(settings)), inputs),
            read_record(data / DATASET, "dataset")["fingerprint"],
            starting_point(settings, weights, sha256_of),
            result.get("revisions", {}),
        )

    run = Run(result["experiment"], result["run"], settings, {}, target)
    train(Job(run, data, weights, find_provenance))


def _first_difference(before: Path, after: Path) -> str:
    steps = [read_record(folder / "steps.json", "steps")["steps"] for folder in (before, after)]
    for then, now in zip(*steps, strict=False):
        if changed := differences(*({key: step[key] for key in _COMPARED} for step in (then, now))):
            return f"The first step that differs is step {then['step']}:{bullets(changed)}"
    return f"No step's loss or gradient norm differs ({len(steps[0])} then, {len(steps[1])} now)."


def _circumstances(result: Record) -> Record:
    keys = ("world_size", "data_fingerprint", "source_digest", "starting_point")
    return result["environment"] | {key: result[key] for key in keys} | result.get("inputs", {})


def reproduce(folder: Path, world_size: int | None = None, keep: Path | None = None) -> bool:
    """Return whether the second run's weights have the recorded hash."""
    before = read_record(folder / "result.json", "result")
    settings, weights = before["settings"], folder / WEIGHTS
    if weights.exists() and sha256_of(weights) != before["weights_sha256"]:
        raise DataError(f"{weights}: does not have the hash in its result.json. Restore it.")
    if keep and keep.exists() and any(keep.iterdir()):
        raise DataError(f"{keep}: is not empty. Give --keep a new folder.")
    _find_starting_weights(folder, before, _settings_of(before))  # Refuse before any launch.
    with tempfile.TemporaryDirectory(prefix="everyrank-") as temporary:
        target = keep or Path(temporary) / "run"
        data = _find_data(folder, before, Path(temporary))
        command = list(map(os.fspath, (SCRIPTS / "train_again.py", folder, data, target)))
        ranks = world_size or before["world_size"]
        if settings["device"] == "cuda" and not world_size:
            ranks = ranks_that_fit(ranks, settings["tensor_parallel"], most_for_one_job())
        if launch(command, ranks, settings["device"]):
            raise TrainingError(f"{folder}: the second run failed; its error is above.")
        after = read_record(target / "result.json", "result")
        for when, result in (("recorded", before), ("now", after)):
            say(f"{when:>8}: {result['weights_sha256']} (world size {result['world_size']})")
        if before["weights_sha256"] == after["weights_sha256"]:
            say("The weights are the same, bit for bit.")
            return True
        say(f"The weights differ. {_first_difference(folder, target)}")
    changes = differences(_circumstances(before), _circumstances(after))
    say(f"What differs in the environment:{bullets(changes or ['nothing that was recorded'])}")
    if settings["strategy"] != "exact":
        say(f"Only strategy exact promises the same bits; this run used {settings['strategy']}.")
    return False
