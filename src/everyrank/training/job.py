"""One run on one rank: sets the loop up, resumes it where it may, and stores what it made."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from everyrank.errors import DataError, TrainingError, bullets
from everyrank.exact.seeding import seed_everything
from everyrank.own_code import load_reference
from everyrank.parallel.ranks import Ranks
from everyrank.parallel.strategy import Strategy
from everyrank.progress import say, warn
from everyrank.shards.manifest import DATASET
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record, read_record, sha256_of
from everyrank.strategies import STRATEGIES
from everyrank.study import pins
from everyrank.study.provenance import Provenance
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState, is_whole, stands_for
from everyrank.tasks.loading import load_task
from everyrank.tasks.settings import Experiment
from everyrank.training import checkpoints, environment, kernels, records
from everyrank.training.accelerate import refuse_conflicting_config
from everyrank.training.batches import Timetable
from everyrank.training.checkpoint_store import CheckpointStore
from everyrank.training.checkpoint_writer import CheckpointWriter
from everyrank.training.lone_rows import refuse_lone_rows
from everyrank.training.loop import Loop
from everyrank.training.models import ModelMaker
from everyrank.training.resuming import announce_resume, refuse_unfit
from everyrank.training.trackers import forget_finished, tracking
from everyrank.training.warm_start import summarise

_LOCK_WAIT_S = 45


@dataclass(frozen=True)
class Job:
    run: Run
    data: Path
    starting_weights: Path | None
    find_provenance: Callable[[], Provenance]
    """It reads the source and the code, so only the leader calls it."""
    force: bool = False
    """Start at step 0, even if the run has finished or has checkpoints."""
    stop_after: int | None = None
    """End with this step's checkpoint, and no result."""

    @classmethod
    def from_study(cls, study: Study, run: Run, force: bool = False) -> "Job":
        data = study.layout.data(run.settings.dataset)

        def find_provenance() -> Provenance:
            pins.pin(study.layout.pins, run.settings)
            state = StudyState(study)
            if provenance := state.provenance(run):
                return provenance
            if (earlier := study.starting_run(run)) and state.dataset(run.settings.dataset):
                raise DataError(f"{run.label} starts from {earlier.label}. Train that first.")
            raise DataError(f"{data}: is older than its source or settings. Shard it again.")

        return cls(run, data, study.starting_weights(run), find_provenance, force)


def train(job: Job) -> Record:
    """Run this rank's part of a job, and return the result."""
    settings, folder = job.run.settings, RunFolder(job.run.folder)
    refuse_conflicting_config(settings)
    # On a GPU, transformers would fetch kernels from the Hub: code that nothing pins or records.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if settings.strategy.startswith("zero") and settings.device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    ranks = Ranks(settings.device, settings.tensor_parallel, settings.stall_timeout)
    with _alone_in(folder.path, ranks), _explaining_memory(settings):
        # Before the task's code is imported: an edit in between then counts as a change.
        provenance = ranks.on_leader(job.find_provenance)
        if finished := ranks.on_leader(lambda: _finished_already(job, folder, provenance)):
            return finished
        return _Training(job, provenance, ranks).run()


def _finished_already(job: Job, folder: RunFolder, provenance: Provenance) -> Record | None:
    if job.force:
        folder.set_rerun("requested")
    result = folder.result()
    is_forced = folder.rerun() in ("requested", "begun")
    if is_forced or result is None or not stands_for(folder, result, provenance):
        return None
    if not is_whole(folder.path, result, sha256_of):
        say(f"{job.run.label}: its weights or its steps are missing or have changed")
        return None
    say(f"{job.run.label}: has already finished, weights {result['weights_sha256']}")
    return result


class _Training:
    def __init__(self, job: Job, provenance: Provenance, ranks: Ranks) -> None:
        self._job, self._provenance, self._ranks = job, provenance, ranks
        settings = job.run.settings
        self._dataset = read_record(job.data / DATASET, "dataset")
        seed_everything(settings.seed, "task")
        self._task = load_task(settings, self._dataset["info"])
        self._task.revisions = provenance.revisions
        self._task.starting_weights = job.starting_weights
        self._precision = environment.set_up(settings, ranks)  # Last, over a task's own choices.
        self._splits = {
            name: ShardDataset(job.data / name, settings.cache_mb)
            for name in self._dataset["splits"]
        }
        self._timetable = Timetable(self._task, self._splits["train"])
        self._make_model = ModelMaker(
            self._task, self._timetable, ranks.device, self._precision, job.starting_weights
        )
        self._origin = provenance.as_record(settings)
        self._origin["environment"] = environment.describe(settings, ranks, self._precision)
        self._store = CheckpointStore(RunFolder(job.run.folder), provenance, settings)

    def run(self) -> Record:
        run, ranks = self._job.run, self._ranks
        if ranks.leads:
            _announce(run, self._timetable, ranks, self._precision)
        ranks.on_leader(lambda: self._task.review_data(self._splits))
        loop = self._set_up_loop()
        first_step, steps = loop.history.step, self._timetable.steps
        # Only from here: imports and model downloads may rightly take longer than any step.
        with (
            _termination() as terminated,
            tracking(run, first_step, steps, ranks.leads) as track,
            ranks.watchdog,
            closing(CheckpointWriter(self._store, self._origin, ranks)) as writer,
        ):

            def wants_stop() -> bool:
                return terminated.is_set() or loop.history.step + 1 == self._job.stop_after

            has_ended = loop.run(track, writer, wants_stop)
            kernels.confirm(run.settings)  # The task's code may have undone a pin.
            if loop.history.step == self._job.stop_after:
                return {}
            if not has_ended:
                raise TrainingError(
                    f"{run.label} was told to stop, and saved step {loop.history.step}. "
                    "The same command carries on from there."
                )
            result = records.publish(loop, run.folder, self._facts(first_step), self._dataset)
            ranks.on_leader(self._tidy_up)
        return result

    def _set_up_loop(self) -> Loop:
        run, ranks, kind = self._job.run, self._ranks, _strategy_of(self._job.run.settings)
        found, kept = ranks.on_leader(self._store.begin)
        resumed = checkpoints.load(found) if found else None

        def distribute() -> Strategy:
            objective = self._make_model.on_cpu() if kind.cuts_on_the_cpu else self._make_model()
            if found and resumed:
                refuse_unfit(found, resumed, self._origin, objective, self._timetable.steps)
                objective.restore(resumed.tensors["model"], resumed.tensors["buffers"])
            return kind(objective, ranks, self._make_model)

        strategy = ranks.in_turn(distribute) if kind.cuts_on_the_cpu else distribute()
        ranks.on_leader(lambda: refuse_lone_rows(strategy.model, self._make_model, self._timetable))
        if ranks.leads and (report := self._make_model.init_report):
            say(f"init_from {self._job.starting_weights}:{summarise(report)}")
        if found and resumed:
            if ranks.leads:
                announce_resume(found, resumed, self._origin)
                self._store.log.carry_on(found, resumed)
            resumed.history.kept += [kept] if kept else []
        return Loop(run.label, strategy, self._splits, self._timetable, self._precision, resumed)

    def _tidy_up(self) -> None:
        self._store.finish()
        forget_finished(self._job.run)

    def _facts(self, first_step: int) -> Record:
        job = self._job
        return {
            "experiment": job.run.experiment,
            "run": job.run.name,
            "digest": self._provenance.digest,
            "resumed_from_step": first_step,
            "data": str(job.data.absolute()),
            "dataset": self._dataset["settings"],
            "starting_weights": job.starting_weights and str(job.starting_weights.absolute()),
            "init_from": self._make_model.init_report,
            **self._origin,
        }


def _strategy_of(settings: Experiment) -> type[Strategy]:
    if settings.shard_weights:
        # Imported here and not through the table, so that the setting changes no run's code.
        from everyrank.parallel.exact_sharded import ExactSharded

        return ExactSharded
    return load_reference(STRATEGIES[settings.strategy])


def _announce(run: Run, timetable: Timetable, ranks: Ranks, precision: str) -> None:
    settings, plan = run.settings, timetable.plan
    say(
        f"{run.label}: {timetable.steps:,} steps; an epoch has {plan.rows_per_epoch:,} rows "
        f"in {plan.steps_per_epoch:,} steps; a step has {settings.global_batch} rows in "
        f"micro-batches of {settings.micro_batch}; {ranks.data_size} data x {ranks.tensor_size} "
        f"tensor ranks on {ranks.device.type}, {settings.strategy}, {precision}"
        + (", sharded" if settings.shard_weights else "")
        + (", sharing a GPU" if ranks.share_a_gpu else "")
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


@contextmanager
def _explaining_memory(settings: Experiment) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        options = [
            f"lower micro_batch, now {settings.micro_batch}, and test_batch",
            *settings.memory_keys,
            "parity_steps: 0, which spares the first rank a second copy of the model",
            "share_gpus: false, if ranks share a card",
            "shard_weights: true on several GPUs, which shards the weights and the optimizer",
        ]
        raise TrainingError(
            f"out of memory ({str(error).splitlines()[0][:160]}). These settings need less:"
            f"{bullets(options)}"
        ) from error
