"""Trains a stored run again, whole or for some steps, in another folder."""

import json
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from everyrank.cli.reproduce.recorded import Recorded, read_side
from everyrank.data.mixtures import dataset_folders, read_dataset, with_fingerprint
from everyrank.data.shards.manifest import fold_folder
from everyrank.data.sources.registry import kind_named
from everyrank.study.digests import content_digest
from everyrank.study.provenance import Inputs, Provenance, RunConfig, starting_point
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run
from everyrank.tasks.registry import task_named
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.train.stored import home_of
from everyrank.utils import migrations
from everyrank.utils.errors import DataError, TrainingError
from everyrank.utils.import_graph import code_digests
from everyrank.utils.installation import SCRIPTS
from everyrank.utils.storage import Record, sha256_of
from everyrank.workflow.launch.gpus import most_for_one_job, ranks_that_fit
from everyrank.workflow.launch.launcher import launch
from everyrank.workflow.launch.rank import restart_pinned


class SecondRun(NamedTuple):
    """What its ranks are told. The paths are absolute."""

    folder: Path
    data: Path
    target: Path
    from_step: int | None = None
    to_step: int | None = None
    trace: Path | None = None
    """Where to write the detail of `to_step`."""

    def as_text(self) -> str:
        return json.dumps(self, default=str)

    @classmethod
    def from_text(cls, text: str) -> "SecondRun":
        values: list[Any] = [Path(v) if isinstance(v, str) else v for v in json.loads(text)]
        return cls(*values)


def in_working_directory(run: Recorded) -> chdir:
    """Work where the run's relative paths begin."""
    record = {"output_dir": str(run.path.resolve())} | run.record
    return chdir(home_of(run.path.resolve(), record))


def settings_of(record: Record) -> Experiment:
    schema = task_named(record["settings"]["task"])
    return schema.model_validate(migrations.settings_to_replay(record))


def dataset_settings(record: Record) -> list[Record]:
    """Return those of the run's dataset, or of each one in its mixture."""
    return list(record["datasets"].values()) if "datasets" in record else [record["dataset"]]


def shard_again(record: Record, source: str | None, scratch: Path) -> Path:
    """Without `source`, each dataset's is where it was. A mixture's have their names in it."""
    from everyrank.data.sources.sharding import write_dataset

    folders = dataset_folders(scratch / "data", record["settings"]["dataset"])
    for (name, folder), settings in zip(folders.items(), dataset_settings(record), strict=True):
        given = f"{source}/{name}" if source and "datasets" in record else source
        values = settings | {"source": given or settings["source"]}
        dataset = kind_named(settings["kind"]).model_validate(values)
        if isinstance(dataset.origin, Path) and not dataset.origin.exists():
            raise DataError(
                f"neither the run's shards ({record['data']}) nor their source ({dataset.source}) "
                "are here. Restore one of them, or name it with --data."
            )
        write_dataset(dataset, folder)
    data = fold_folder(scratch / "data", record["settings"].get("fold"))
    return with_fingerprint(data, record["settings"]["dataset"], record["data_fingerprint"]) or data


def find_data(run: Recorded, scratch: Path) -> Path:
    """Return shards with the run's fingerprint if there are any, or else shard its source anew."""
    if data := RunFolder(run.path).shards_of(run.record):
        return data.absolute()
    if "dataset" not in run.record:  # A checkpoint of one of the first two releases.
        raise DataError(f"{run.path}: its shards are gone. Shard its dataset again.")
    return shard_again(run.record, None, scratch)


def find_starting_weights(run: Recorded, settings: Experiment) -> Path | None:
    """Look where they were, and where they are if they have moved with the run or the study."""
    if not settings.init_from:
        return None
    recorded, places = run.record.get("starting_weights") or settings.init_from, list[Path]()
    places += (
        RunFolder(run.path).weights_like(str(recorded), run.record) if "data" in run.record else []
    )
    places += [settings.init_from, settings.init_from / WEIGHTS]
    for path in filter(Path.is_file, map(Path.resolve, places)):
        if starting_point(settings, path, sha256_of) == run.record["starting_point"]:
            return path
    raise DataError(
        f"{run.path}: started from the weights in {recorded}, which are gone or have changed. "
        "Restore them there, or beside the run as they lay."
    )


def used_weights(run: Recorded) -> dict[str, Path]:
    from everyrank.train.uses import find_used_weights

    return {n: find_used_weights(run.path, run.record, n) for n in run.record.get("used", {})}


def recorded_ranks(record: Record) -> int:
    settings, ranks = record["settings"], record["world_size"]
    if settings["device"] == "cuda":
        return ranks_that_fit(ranks, settings["tensor_parallel"], most_for_one_job())
    return ranks


def start(
    second: SecondRun,
    ranks: int,
    device: str,
    log: Path | None = None,
    variables: Mapping[str, str] = MappingProxyType({}),
) -> None:
    """With a log, the ranks' output goes there alone, and is shown only if they fail."""
    command = [str(SCRIPTS / "replay.py"), second.as_text()]
    if launch(command, ranks, device, log=log, quiet=bool(log), variables=variables):
        error = f":\n{log.read_text(errors='replace')[-2000:]}" if log else "; its error is above."
        raise TrainingError(f"{second.folder}: the second run failed{error}")


def train_on_this_rank(second: SecondRun) -> None:
    run = read_side(second.folder)
    settings = settings_of(run.record)
    if settings.portable:
        restart_pinned()
    from everyrank.core.distributed import launched_world_size
    from everyrank.train.job import Job, train

    weights = find_starting_weights(run, settings)
    used = used_weights(run)
    changes: Record = {"checkpoint_store": None} | ({"trackers": ()} if second.to_step else {})
    if second.from_step:
        changes["resume_from"] = run.checkpoints()[second.from_step]
    if settings.tensor_slices and launched_world_size() % settings.tensor_parallel:
        changes["tensor_parallel"] = 1
    settings = settings.model_copy(update=changes)

    def find_inputs() -> Inputs:
        inputs = {str(path): content_digest(path, sha256_of) for path in settings.inputs}
        provenance = Provenance(
            RunConfig.of(settings, code_digests(*settings.code()), inputs),
            read_dataset(second.data, settings.dataset)["fingerprint"],
            starting_point(settings, weights, sha256_of),
            run.record.get("revisions", {}),
            used=run.record.get("used", {}),
        )
        return Inputs(provenance, second.data, weights, used_weights=used)

    names = RunFolder(run.path).home.parts[-2:]
    job = Job(
        Run(names[0], names[-1], settings, {}, second.target),
        find_inputs,
        stop_after=second.to_step,
        is_replay=True,
        trace=second.trace,
        hub_commits=run.record.get("hub_commits", {}),
    )
    train(job)
