"""One run on one rank: sets the loop up, resumes it where it may, and stores what it made."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import filelock
import torch

from everyrank.core.ranks import Ranks
from everyrank.core.seeding import seed_everything
from everyrank.core.trace import write_trace
from everyrank.data.mixtures import read_dataset
from everyrank.strategies.base import Strategy
from everyrank.study import pins, store
from everyrank.study.inputs import inputs_of
from everyrank.study.provenance import Inputs
from everyrank.study.reuse import finished_result
from everyrank.study.run_folder import LOCK, RunFolder
from everyrank.study.schema import Run, Study
from everyrank.tasks.base import Task
from everyrank.tasks.loading import load_task
from everyrank.tasks.settings import Experiment
from everyrank.train import environment, joining, leaks, portable, results, review
from everyrank.train.batches import BatchSampler
from everyrank.train.checkpoint import files as checkpoints
from everyrank.train.checkpoint.resume import announce_resume, check_compatible
from everyrank.train.checkpoint.store import CheckpointStore
from everyrank.train.checkpoint.writer import CheckpointWriter
from everyrank.train.checks.dry_runs import check_batch_norm_rows
from everyrank.train.environment import refuse_conflicting_config
from everyrank.train.init_from import summarise
from everyrank.train.loading import load_model
from everyrank.train.loop import Loop
from everyrank.train.model_factory import ModelFactory
from everyrank.train.preview import preview
from everyrank.train.splits import open_splits
from everyrank.train.trackers import forget_finished, tracking
from everyrank.train.uses import FrozenModels
from everyrank.utils.errors import DataError, Diverged, Interrupted, TrainingError, bullets
from everyrank.utils.findings import collecting
from everyrank.utils.progress import echo
from everyrank.utils.restarts import JobNotes
from everyrank.utils.storage import Record
from everyrank.utils.user_code import load_reference

_LOCK_WAIT_S = 45


@dataclass(frozen=True)
class Job:
    run: Run
    find_inputs: Callable[[], Inputs]
    """It reads the source and the code, so only rank 0 calls it."""
    rerun: str | None = None
    """Names a request to start at step 0, even if the run has finished or has checkpoints."""
    stop_after: int | None = None
    """End with this step's checkpoint, and no result."""
    is_replay: bool = False
    """It repeats a stored run, whose checkpoints fit although its files may have moved."""
    trace: Path | None = None
    """Where to write the detail of the step `stop_after`."""
    pins: Path | None = None
    """The file that pins the Hub models which a custom task loads by itself."""
    hub_commits: dict[str, str] = field(default_factory=dict)
    """The commits of those models. It fills as they are loaded."""

    @classmethod
    def from_study(
        cls, study: Study, run: Run, force: bool | str = False, key: str | None = None
    ) -> "Job":
        # Ranks that start again after a death must not take the request for a new one.
        request = notes.folder.name if (notes := JobNotes.of_this_job()) else uuid4().hex
        rerun = request if force is True else force or None
        return cls(run, lambda: inputs_of(study, run, key), rerun, pins=study.layout.pins)


def make_task(
    settings: Experiment, info: Record, revisions: dict[str, str], starting_weights: Path | None
) -> Task:
    seed_everything(settings.seed, "task")
    task = load_task(settings, info)
    task.revisions, task.starting_weights = revisions, starting_weights
    return task


def train(job: Job) -> Record:
    """Run this rank's part of a job, and return the result. `scripts/train.py` has the stages."""
    with joined(job) as ranks:
        inputs = ranks.on_rank_zero(job.find_inputs)
        result = ranks.on_rank_zero(lambda: finished_already(job, inputs))
        result = result or fit(job, inputs, ranks)
        ranks.on_rank_zero(lambda: save_result(job, inputs))
        return result


@contextmanager
def joined(job: Job) -> Iterator[Ranks]:
    """Join the process group, and lock the run's folder."""
    settings = job.run.settings
    ranks = _join_ranks(settings, settings.tensor_parallel)
    with _locking(job.run.folder, ranks), _explaining_out_of_memory(settings):
        yield ranks


def _join_ranks(settings: Experiment, tensor_parallel: int) -> Ranks:
    refuse_conflicting_config(settings)
    # On a GPU, transformers would fetch kernels from the Hub: code that nothing pins or records.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if settings.device == "cpu":  # DeepSpeed would choose a GPU if it saw one.
        os.environ["DS_ACCELERATOR"] = "cpu"
    return Ranks(settings.device, tensor_parallel, settings.stall_timeout)


def check_joiner(job: Job) -> None:
    """Raise an error unless this machine may add ranks to the running job. It changes nothing."""
    folder, settings = RunFolder(job.run.folder), job.run.settings
    try:
        inputs = job.find_inputs()
    except DataError as error:
        raise DataError(
            f"cannot join {folder.path}: this machine has other data than the job, which goes on. "
            f"Use the job's study and files. ({error})"
        ) from error
    joining.refuse_other_facts(folder, joining.facts_of(inputs.provenance.as_record(settings)))
    with pins.pinning_downloads(settings, job.pins, job.hub_commits):
        training = _Training(job, inputs, _join_ranks(settings, 1))
        joining.refuse_other_facts(folder, joining.facts_of(training.origin))
        joining.refuse_other_bits(folder, training.make_model)


def finished_already(job: Job, inputs: Inputs) -> Record | None:
    folder, notes = RunFolder(job.run.folder), JobNotes.of_this_job()
    if notes and notes.has_changed(job.run.label, inputs.provenance.resume_digest):
        raise TrainingError(
            f"{job.run.label}: its ranks had to start again, and its code or data has changed "
            "since the job began. Undo that to resume, or run the study again to start anew."
        )
    if inputs.key:
        store.save_shown_run(folder)
    if job.rerun:
        folder.request_rerun(job.rerun)
    if folder.rerun() in ("requested", "begun"):
        return None
    return finished_result(job.run, inputs.provenance, inputs.data)


def fit(job: Job, inputs: Inputs, ranks: Ranks) -> Record:
    """Resume from the newest checkpoint, train to the end, and export into the run's folder."""
    with (
        collecting(job.run.label, job.run.settings.allow, shown=ranks.is_rank_zero),
        pins.pinning_downloads(job.run.settings, job.pins, job.hub_commits),
    ):
        return _Training(job, inputs, ranks).run()


def save_result(job: Job, inputs: Inputs) -> None:
    if inputs.key and job.stop_after is None:
        store.save_run(RunFolder(job.run.folder), inputs.key)


class _Training:
    def __init__(self, job: Job, inputs: Inputs, ranks: Ranks) -> None:
        provenance, data, weights, _, used = inputs
        self._job, self._inputs, self._ranks = job, inputs, ranks
        settings = job.run.settings
        self._dataset = read_dataset(data, settings.dataset)
        # First, since another run's task may draw random numbers or change torch's settings.
        models = {name: load_model(path, ranks.device) for name, path in used.items()}
        self._task = make_task(settings, self._dataset["info"], provenance.revisions, weights)
        self._task.run_state.uses = FrozenModels(list(models), models.__getitem__)
        self._precision = environment.set_up(settings, ranks)  # Last, over a task's own choices.
        self._splits = open_splits(self._task, data)
        self._trained: list[leaks.Trained] = []
        self._sampler = BatchSampler(self._task, self._splits["train"])
        self.make_model = ModelFactory(
            self._task, self._sampler, ranks.device, self._precision, weights
        )
        self.origin = provenance.as_record(settings) | self._places()
        self.origin["environment"] = environment.describe(settings, ranks, self._precision)
        self._store = CheckpointStore(
            RunFolder(job.run.folder), provenance, settings, self._sampler.steps
        )

    def _places(self) -> Record:
        """Checkpoints have these too, so that an unfinished run can be replayed."""
        job, weights = self._job, self._inputs.starting_weights
        return {
            "experiment": job.run.experiment,
            "run": job.run.name,
            "output_dir": str(job.run.folder.absolute()),
            "working_directory": str(Path.cwd()),
            "data": str(self._inputs.data.absolute()),
            "dataset": self._dataset["settings"],
            **({"datasets": self._dataset["datasets"]} if job.run.settings.is_mixture else {}),
            "starting_weights": weights and str(weights.absolute()),
            "used_weights": {n: str(p.absolute()) for n, p in self._inputs.used_weights.items()},
            "hub_commits": job.hub_commits,
        }

    def run(self) -> Record:
        run, ranks = self._job.run, self._ranks
        if ranks.is_rank_zero:
            _announce(run, self._sampler, ranks, self._precision)
        ranks.on_rank_zero(
            lambda: review.before_training(run, self.make_model, self._splits, ranks.dp_size)
        )
        ranks.on_rank_zero(
            lambda: joining.publish(RunFolder(run.folder), self.origin, self.make_model)
        )
        loop = self._set_up_loop(ranks.on_rank_zero(self._find_leaks))
        notes = JobNotes.of_this_job()
        known = {restart["time"] for restart in loop.history.restarts}
        loop.history.restarts += [
            restart | {"step": loop.history.step, "ranks": ranks.size}
            for restart in ranks.on_rank_zero(lambda: notes.restarts() if notes else [])
            if restart["time"] not in known
        ]
        first_step, steps = loop.history.step, self._sampler.steps
        # Only from here: imports and model downloads may rightly take longer than any step.
        with (
            _termination(ranks.watchdog.is_told_to_stop) as terminated,
            tracking(run, first_step, steps, ranks.is_rank_zero) as track,
            ranks.watchdog,
            closing(CheckpointWriter(self._store, self.origin, ranks, first_step)) as writer,
        ):

            def wants_stop() -> bool:
                is_asked = terminated.is_set() or bool(notes and notes.wants_stop())
                return is_asked or loop.history.step + 1 == self._job.stop_after

            loop.trace_step = self._job.stop_after if self._job.trace else None
            if run.searched:  # So that a NaN reaches the loss, where all ranks see it.
                torch.distributions.Distribution.set_default_validate_args(False)
            try:
                has_ended = loop.run(track, writer, wants_stop)
            except Diverged as error:
                if not run.searched:
                    raise
                origin = self.origin | {"digest": self._inputs.provenance.digest}
                given = (loop, run.folder, origin, error)
                return ranks.on_rank_zero(lambda: results.publish_diverged(*given))
            # Ranks that stop to let others join upload the checkpoint when they start again.
            is_paused = not has_ended and notes and notes.wants_stop() and not terminated.is_set()
            ranks.on_rank_zero(lambda: None if is_paused else self._store.wait_for_uploads())
            portable.confirm(run.settings)  # The task's code may have undone a pin.
            if loop.history.step == self._job.stop_after:
                if self._job.trace and ranks.is_rank_zero:
                    traced = {"steps": loop.history.steps[-1:], "entries": loop.trace_entries}
                    write_trace(self._job.trace, traced)
                return {}
            if not has_ended:
                raise Interrupted(
                    f"{run.label} was told to stop, and saved step {loop.history.step}. "
                    "It resumes from there."
                )
            facts = self._facts(first_step)
            result = results.publish(loop, run.folder, facts, self._dataset, self._trained)
            ranks.on_rank_zero(self._clean_up)
        return result

    def _find_leaks(self) -> dict[str, leaks.Seen]:
        run, train, start = self._job.run, self._splits["train"], self._inputs.starting_weights
        weights = list(filter(None, (start, *self._inputs.used_weights.values())))
        self._trained = leaks.trained_on(run.label, train, run.settings.max_samples, weights)
        return {
            name: leaks.seen_in(name, split, self._trained, train)
            for name, split in self._splits.items()
            if name != "train"
        }

    def _set_up_loop(self, seen: dict[str, leaks.Seen]) -> Loop:
        run, ranks = self._job.run, self._ranks
        kind = load_reference(run.settings.strategy_reference)
        found, kept = ranks.on_rank_zero(self._store.begin)
        resumed = checkpoints.load(found) if found else None

        def distribute() -> Strategy:
            train_module = self.make_model.on_cpu() if kind.init_on_cpu else self.make_model()
            if found and resumed:
                origin = resumed.record if self._job.is_replay else self.origin
                check_compatible(found, resumed, origin, train_module, self._sampler.steps)
                train_module.restore(resumed.tensors["model"], resumed.tensors["buffers"])
            return kind(train_module, ranks, self.make_model)

        strategy = ranks.in_turn(distribute) if kind.init_on_cpu else distribute()
        ranks.on_rank_zero(
            lambda: check_batch_norm_rows(strategy.model, self.make_model, self._sampler)
        )
        if ranks.is_rank_zero and (report := self.make_model.init_report):
            echo(f"init_from {self._inputs.starting_weights}:{summarise(report)}")
        if found and resumed:
            if ranks.is_rank_zero:
                announce_resume(found, resumed, self.origin)
                self._store.log.resume_from(found, resumed)
            resumed.history.kept += [kept] if kept else []
        return Loop(
            run.label, strategy, self._splits, self._sampler, self._precision, resumed, seen
        )

    def _clean_up(self) -> None:
        self._store.finish()
        forget_finished(self._job.run)

    def _facts(self, first_step: int) -> Record:
        return {
            "digest": self._inputs.provenance.digest,
            "resumed_from_step": first_step,
            "steps_per_epoch": self._sampler.plan.steps_per_epoch,
            "init_from": self.make_model.init_report,
            "preview": self._ranks.on_rank_zero(lambda: preview(self._task, self._sampler)),
            **self.origin,
        }


def _announce(run: Run, sampler: BatchSampler, ranks: Ranks, precision: str) -> None:
    settings, plan = run.settings, sampler.plan
    echo(
        f"{run.label}: {sampler.steps:,} steps; an epoch has {plan.rows_per_epoch:,} rows "
        f"in {plan.steps_per_epoch:,} steps; a step has {settings.global_batch} rows in "
        f"micro-batches of {settings.micro_batch}; {ranks.dp_size} data x {ranks.tp_size} "
        f"tensor ranks on {ranks.device.type}, {settings.strategy}, {precision}"
        + (", sharded" if settings.shard_weights else "")
        + (", sharing a GPU" if ranks.share_a_gpu else "")
    )
    if sampler.mixture:
        echo(f"{run.label}: {sampler.mixture.describe(sampler.steps)}")


@contextmanager
def _termination(asked: threading.Event) -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a request that the loop honours after the current step."""
    signals = (signal.SIGTERM, signal.SIGINT)
    handlers = [signal.signal(number, lambda *_: asked.set()) for number in signals]
    try:
        yield asked
    finally:
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)


@contextmanager
def _locking(folder: Path, ranks: Ranks) -> Iterator[None]:
    if not ranks.is_rank_zero:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The wait covers ranks of a killed job that have yet to notice.
        lock = filelock.FileLock(folder / LOCK).acquire(timeout=_LOCK_WAIT_S)
    except filelock.Timeout as error:
        raise TrainingError(f"{folder}: another job is training here. Wait, or stop it.") from error
    with lock:
        yield


@contextmanager
def _explaining_out_of_memory(settings: Experiment) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        options = [
            f"lower micro_batch, now {settings.micro_batch}, and test_batch",
            *settings.memory_keys,
            "parity_steps: 0, which spares rank 0 a second copy of the model",
            "share_gpus: false, if ranks share a GPU",
            "shard_weights: true on several GPUs, which shards the weights and the optimizer",
        ]
        raise TrainingError(
            f"out of memory ({str(error).splitlines()[0][:160]}). These settings need less:"
            f"{bullets(options)}"
        ) from error
