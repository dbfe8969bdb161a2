"""One run on one rank: sets the loop up, resumes it where it may, and stores what it made."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import filelock

from everyrank.checks.ledger import Ledger
from everyrank.checks.parity import Parity
from everyrank.errors import DataError, TrainingError
from everyrank.launch.accelerate import refuse_conflicting_config
from everyrank.parallel.ranks import Ranks
from everyrank.parallel.strategy import Strategy
from everyrank.progress import say, warn
from everyrank.shards.manifest import DATASET
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record, read_record
from everyrank.study.digests import (
    Digests,
    resume_digest,
    source_digest,
    starting_point,
    weights_file,
)
from everyrank.study.schema import Run, Study
from everyrank.tasks.base import Objective, Task
from everyrank.tasks.loading import load_task
from everyrank.training import checkpoints, environment, records
from everyrank.training.batches import Timetable, seed_everything
from everyrank.training.checkpoints import Checkpoint, Checkpoints
from everyrank.training.history import History
from everyrank.training.lone_rows import refuse_lone_rows
from everyrank.training.loop import Loop
from everyrank.training.resuming import announce_resume, refuse_unfit
from everyrank.training.trackers import tracking
from everyrank.training.warm_start import summarise, warm_start

_LOCK_WAIT_S = 45


@dataclass(frozen=True)
class Job:
    run: Run
    data: Path
    starting_weights: Path | None = None
    digest: str = ""
    """The rerun digest, by which the tables know a result to be current."""

    @classmethod
    def from_study(cls, study: Study, run: Run) -> "Job":
        earlier = study.starting_run(run)
        start = earlier.folder if earlier else run.settings.init_from
        data = study.layout.data(run.settings.dataset)
        digests, name = Digests(study), run.settings.dataset
        if read_record(data / DATASET, "dataset")["digest"] != digests.dataset(name):
            raise DataError(f"{data}: is older than its source or settings. Shard it again.")
        return cls(run, data, start and weights_file(start), digests.run(run))


def train(job: Job) -> Record | None:
    """Run this rank's part of a job. The leader returns the result."""
    settings = job.run.settings
    dataset = read_record(job.data / DATASET, "dataset")
    task = load_task(settings, dataset["info"])
    refuse_conflicting_config(settings)
    if settings.strategy.startswith("zero") and settings.device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    name = settings.strategy.rstrip("23")
    kind = getattr(import_module(f"everyrank.parallel.{name}"), name.capitalize())
    ranks = Ranks(settings.device, settings.tensor_parallel, settings.stall_timeout)
    with _alone_in(job.run.folder, ranks), _termination() as terminated:
        return _train(job, dataset, task, kind, ranks, terminated)


def _train(
    job: Job,
    dataset: Record,
    task: Task,
    kind: type[Strategy],
    ranks: Ranks,
    terminated: threading.Event,
) -> Record | None:
    run, settings = job.run, job.run.settings
    precision = environment.set_up(settings, ranks)
    splits = {name: ShardDataset(job.data / name, settings.cache_mb) for name in dataset["splits"]}
    timetable = Timetable(task, splits["train"])
    start = ranks.from_leader(
        starting_point(settings, job.starting_weights) if ranks.leads else None
    )
    origin: Record = {
        "settings": settings.model_dump(mode="json"),
        "data_fingerprint": dataset["fingerprint"],
        "source_digest": source_digest(settings),
        "starting_point": start,
        "resume_digest": resume_digest(settings, dataset["fingerprint"], start),
        "environment": environment.describe(settings, ranks, precision),
    }
    store = Checkpoints(
        run.folder, origin["resume_digest"], settings.keep_checkpoints, settings.resume_from
    )
    if ranks.leads:
        _announce(run, timetable, ranks, precision)
    found = ranks.from_leader(store.begin() if ranks.leads else None)
    resumed = checkpoints.load(found) if found else None

    init_report: dict[str, list[str]] = {}

    def plain_objective() -> Objective:
        seed_everything(settings.seed, "first weights")
        model = task.build_model()
        if weights := job.starting_weights:
            init_report.update(
                warm_start(model, weights, settings.init_partial, task.saves_frozen_weights)
            )
        return Objective(task, model, ranks.device, precision == "bf16").train()

    objective = plain_objective()
    refuse_lone_rows(objective, plain_objective, timetable, splits["train"])
    if init_report and ranks.leads:
        say(f"init_from {job.starting_weights}:{summarise(init_report)}")
    if found and resumed:
        refuse_unfit(found, resumed, origin, objective.model, timetable.steps)
        objective.model.load_state_dict(resumed.tensors["model"], strict=False)
        if ranks.leads:
            announce_resume(found, resumed, origin)
    strategy = kind(objective, ranks, plain_objective)
    history = History(**resumed.record["history"]) if resumed else History()
    ledger = Ledger(splits["train"], timetable.samples, ranks)
    if resumed:
        strategy.load_optimizer_state(resumed.tensors["optimizer"])
        ledger.load(resumed.tensors["ledger"])

    resumed_from_step = len(history.steps)
    loop = Loop(
        run.label,
        strategy,
        splits,
        timetable,
        history,
        ledger,
        Parity(strategy, precision, history.parity),
        best_weights=resumed.tensors["best"] if resumed else {},
        save=lambda state: store.save(Checkpoint(origin | state.record, state.tensors)),
        wants_stop=terminated.is_set,
    )
    facts = {
        "experiment": run.experiment,
        "run": run.name,
        "digest": job.digest,
        "resumed_from_step": resumed_from_step,
        "data": str(job.data.absolute()),
        "dataset": dataset["settings"],
        "starting_weights": job.starting_weights and str(job.starting_weights.absolute()),
        "init_from": init_report,
    }
    # Only from here: imports and model downloads may rightly take longer than any step.
    with ranks.watchdog, tracking(run, resumed_from_step, ranks.leads) as track:
        if not loop.run(track):
            ranks.gather(None)  # Nobody leaves before the leader has written the checkpoint.
            raise TrainingError(
                f"{run.label} was told to stop, and saved step {len(history.steps)}. "
                "The same command carries on from there."
            )
        result = records.publish(loop, run.folder, facts | origin)
    if ranks.leads:
        store.finish()
    ranks.gather(None)
    return result


def _announce(run: Run, timetable: Timetable, ranks: Ranks, precision: str) -> None:
    settings = run.settings
    say(
        f"{run.label}: {timetable.steps:,} steps; an epoch has {timetable.rows_per_epoch:,} rows "
        f"in {timetable.steps_per_epoch:,} steps; a step has {settings.global_batch} rows in "
        f"micro-batches of {settings.micro_batch}; {ranks.data_size} data x {ranks.tensor_size} "
        f"tensor ranks on {ranks.device.type}, {settings.strategy}, {precision}"
    )
    if (busy := len(timetable.step(1).micro_batches)) < ranks.data_size:
        warn(
            f"a step has {busy} micro-batches, so {ranks.data_size - busy} of the "
            f"{ranks.data_size} data-parallel ranks are idle. Lower micro_batch or world_size."
        )


@contextmanager
def _termination() -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a request that the loop honours after the current step."""
    asked, signals = threading.Event(), (signal.SIGTERM, signal.SIGINT)
    handlers = [signal.signal(number, lambda *_: asked.set()) for number in signals]
    try:
        yield asked
    finally:
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)


@contextmanager
def _alone_in(folder: Path, ranks: Ranks) -> Iterator[None]:
    if not ranks.leads:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The wait covers ranks of a killed job that have yet to notice.
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=_LOCK_WAIT_S)
    except filelock.Timeout as error:
        raise TrainingError(f"{folder}: another job is training here. Wait, or stop it.") from error
    with lock:
        yield
