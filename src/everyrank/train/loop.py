"""The training loop that every task and strategy goes through."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from everyrank.core.buffers import saved_buffers
from everyrank.core.distributed import is_lost_peer
from everyrank.core.engine import StepEngine
from everyrank.core.sampler import StepRows
from everyrank.core.trace import StepTrace
from everyrank.data.mixtures import Split
from everyrank.data.shards.codec import KEY
from everyrank.strategies.base import Named, Strategy, Tensors
from everyrank.tasks.specialized import FineTuningTask, RolloutTask, ScheduledTask, generates
from everyrank.train.batches import BatchSampler, read_rows
from everyrank.train.best_model import AVERAGED, BestModel
from everyrank.train.checkpoint.files import Loaded
from everyrank.train.checkpoint.writer import CheckpointWriter
from everyrank.train.checks.cross import WrongArithmetic
from everyrank.train.checks.in_step import StepChecks
from everyrank.train.ema import WeightEma
from everyrank.train.evaluation import evaluate
from everyrank.train.history import History, numbers_of
from everyrank.train.leaks import Seen
from everyrank.train.loader import MicroBatchLoader
from everyrank.train.model_factory import cache_buffers
from everyrank.train.step import TrainStep
from everyrank.train.trackers import Track
from everyrank.utils.errors import TrainingError
from everyrank.utils.findings import collected, keep
from everyrank.utils.findings.training import ADVICE
from everyrank.utils.progress import Progress, echo
from everyrank.utils.storage import Record

_UPDATE_WITHIN_S = 10


class Loop:
    def __init__(
        self,
        label: str,
        strategy: Strategy,
        splits: dict[str, Split],
        sampler: BatchSampler,
        precision: str,
        resumed: Loaded | None,
        seen: dict[str, Seen],
    ) -> None:
        self.seen = seen
        self.label, self.strategy, self.sampler = label, strategy, sampler
        self.held_out = {name: split for name, split in splits.items() if name != "train"}
        settings = strategy.settings
        self.history = resumed.history if resumed else History()
        caches = cache_buffers(strategy, sampler)
        self.checks = StepChecks(strategy, sampler, precision, self.history, caches)
        self.train_step = TrainStep(strategy, sampler, self.checks, self.history, caches)
        self.engine = self.train_step.engine
        self.best_model = BestModel(settings, self.history)
        self.ema = WeightEma(strategy, settings.ema) if settings.ema else None
        self.best_weights: Tensors = {}
        # A second rank has them too, to save them if rank 0 dies.
        self._has_best_weights = strategy.ranks.rank < (2 if strategy.is_replicated else 1)
        self._is_epoch_closed = resumed is not None and sampler.plan.ends_epoch(self.history.step)
        self.trace_step: int | None = None
        self.trace_entries: list[Record] = []
        if resumed:
            self._load(resumed)

    def _load(self, resumed: Loaded) -> None:
        strategy, stored = self.strategy, resumed.tensors
        keep(self.history.findings)
        strategy.load_optimizer_state(stored["optimizer"])
        strategy.load_state(resumed.record.get("strategy", {}))
        self.engine.ledger.load(dict(stored["ledger"]))
        if best := stored["best"]:
            named = ((n, best.cut_like(n, like)) for n, like in strategy.weights() if n in best)
            self.best_weights = strategy.snapshot(named, self._has_best_weights)
        if self.ema:
            self.ema.load(stored["average"])
        if isinstance(task := self.sampler.task, ScheduledTask):
            scores = {evaluation["step"]: evaluation for evaluation in self.history.evaluations}
            for step in range(1, self.history.step + (not self.history.awaits_evaluation)):
                task.after_step(step, self.sampler.plan.ends_epoch(step), scores.get(step, {}))

    @property
    def _has_ended(self) -> bool:
        return self.history.step >= self.sampler.steps or self.best_model.should_stop

    def run(self, track: Track, writer: CheckpointWriter, wants_stop: Callable[[], bool]) -> bool:
        """Train to the end and return True, or checkpoint and return False when told to."""
        ranks, history = self.strategy.ranks, self.history
        if self.strategy.is_replicated and ranks.size > 1:
            ranks.watchdog.on_lost_rank = partial(self._save_alone, writer)
        try:
            self._begin(track, writer)
            loader = MicroBatchLoader(
                self.strategy, self.sampler, self.engine.balancer, history.step + 1
            )
            with closing(loader):
                self._train(loader, track, writer, wants_stop)
            writer.wait()
        except WrongArithmetic as error:
            writer.wait()
            advice = ranks.on_rank_zero(
                lambda: writer.store.distrust_after(history.checked_step or 0)
            )
            raise TrainingError(f"{error} {advice}") from error
        except RuntimeError as error:
            if is_lost_peer(error) and ranks.watchdog.on_lost_rank:
                ranks.watchdog.on_lost_rank()
            raise
        finally:
            ranks.watchdog.on_lost_rank = None
        return self._has_ended

    def _begin(self, track: Track, writer: CheckpointWriter) -> None:
        history, task = self.history, self.sampler.task
        if history.awaits_evaluation:
            self._after_update(self.sampler.step(history.step), track, writer, stop=False)
        elif self._has_ended and (last := history.last_evaluation):
            # The checkpoint may be of a release with fewer scores.
            history.last_evaluation = last | self.scores()
            history.evaluations[-1:] = [numbers_of(history.last_evaluation)]
        if not self._has_ended:
            history.world_sizes.append(self.strategy.ranks.size)
        if history.step == 0 and isinstance(task, FineTuningTask) and task.evaluates_at_start:
            track(0, self._evaluate(0, 0))
        elif history.step == 0 and self.best_model.is_asked_for:
            self.best_model.refuse_unknown(self.scores())  # Now, not after the first epoch.

    def _train(
        self,
        loader: MicroBatchLoader,
        track: Track,
        writer: CheckpointWriter,
        wants_stop: Callable[[], bool],
    ) -> None:
        history, is_shown, stop = self.history, self.strategy.ranks.is_rank_zero, False
        progress = Progress(self.label, self.sampler.steps, "step", history.step, shown=is_shown)
        while not (stop or self._has_ended):
            step = self.sampler.step(history.step + 1)
            with self._tracing(step) if step.number == self.trace_step else nullcontext():
                stop = self.train_step.run(step, loader, wants_stop, self._on_update)
            track(step.number, history.steps[-1])
            self._show_progress(progress)
            self._after_update(step, track, writer, stop)

    def _on_update(self) -> None:
        self._is_epoch_closed = False
        if self.ema:
            self.ema.update(self.history.step)

    def _after_update(
        self, step: StepRows, track: Track, writer: CheckpointWriter, stop: bool
    ) -> None:
        """Close the epoch, evaluate and save, as far as each is due."""
        settings, history, number = self.strategy.settings, self.history, step.number
        if step.ends_epoch and not self._is_epoch_closed:
            history.epochs.append(self.close_epoch(step))
            self._is_epoch_closed = True
        due, is_last = self.sampler.evaluates_after(number), number == self.sampler.steps
        scores = self._evaluate(number, step.epoch) if due or is_last else {}
        history.awaits_evaluation = False
        if scores:
            track(number, scores)
        if isinstance(task := self.sampler.task, ScheduledTask):
            task.after_step(number, step.ends_epoch, scores)
        saves = number % settings.checkpoint_every == 0 or number == writer.stable_until
        if saves or stop or self._has_ended:
            # An evaluation that only a last step gets may have changed the best weights.
            has_extra_best = is_last and not due and settings.keep_best
            is_shared = number <= writer.stable_until and not has_extra_best
            writer.write(self.strategy, self._state(step, self.engine), history, is_shared)

    def _save_alone(self, writer: CheckpointWriter) -> None:
        """Save the last whole step after a rank has died. This rank trains no further."""
        history, train_step, rank = self.history, self.train_step, self.strategy.ranks.rank
        # The lock stays taken, in case this is the watchdog's thread and the main one goes on.
        is_whole = train_step.lock.acquire(timeout=_UPDATE_WITHIN_S) and train_step.is_whole
        lacks_best = history.best and not self._has_best_weights
        # A step's completions cannot be sampled again once one of its phases has updated.
        lacks_batches = history.phases and generates(self.sampler.task)
        if not (is_whole and history.step) or lacks_best or lacks_batches:
            return
        last = self.sampler.step(history.step)
        if (engine := self.engine.alone(last, self._is_epoch_closed)) is None:
            return
        if last.ends_epoch and not self._is_epoch_closed:
            history.epochs.append(self.close_epoch(last, engine))
        if writer.write_alone(self.strategy, self._state(last, engine), history):
            echo(f"{self.label}: a rank has gone, and rank {rank} has saved step {history.step}")

    @contextmanager
    def _tracing(self, step: StepRows) -> Iterator[None]:
        strategy = self.strategy
        self.engine.trace = trace = StepTrace(strategy.model)
        for index, numbers in enumerate(step.micro_batches):
            for row in read_rows(self.sampler.split, step.rows, numbers):
                for sample, _, _ in row:
                    fields = {name: value for name, value in sample.items() if name != KEY}
                    trace.add("sample", f"sample {int(sample[KEY]) + 1}", fields, index)
        trace.add_all("start", strategy.full_state_dict().items())
        yield
        rates = sorted({group["lr"] for group in strategy.optimizer.param_groups})
        trace.add("update", "the learning rate", ", ".join(map(str, rates)))
        trace.add_all("update", strategy.full_state_dict().items())
        self.engine.trace, self.trace_entries = None, trace.gather(strategy.ranks.world_group)

    def _show_progress(self, progress: Progress) -> None:
        task, steps = self.strategy.train_module.task, self.history.steps
        headline = task.headline if isinstance(task, RolloutTask) else "loss"
        value = steps[-1].get(headline)
        progress.advance(note="" if value is None else f"{headline} {value:.4f}")
        is_rank_zero = self.strategy.ranks.is_rank_zero
        if is_rank_zero and isinstance(task, RolloutTask) and (advice := task.advise(steps)):
            ADVICE.report(advice)

    def close_epoch(self, last: StepRows, engine: StepEngine | None = None) -> Record:
        found, settings = (engine or self.engine).close_epoch(last), self.strategy.settings
        if settings.is_mixture:
            each = found.pop("datasets", [dict(found)])
            found["datasets"] = dict(zip(settings.dataset_names, each, strict=True))
        return {"epoch": last.epoch, "complete": last.ends_epoch} | found

    def buffers(self) -> Tensors:
        return self.engine.buffers.tracked()

    @contextmanager
    def averaged(self, wanted: bool = True) -> Iterator[None]:
        if not (self.ema and wanted):
            yield
            return
        with self.train_step.lock, self.ema.in_the_model():
            yield

    @property
    def leads_with_best(self) -> bool:
        """Early stopping goes on past the weights that it chooses, only to be sure of them."""
        return bool(self.strategy.settings.early_stopping and self.history.best)

    def scores(self) -> Record:
        strategy, results = self.strategy, Record()
        self.sampler.task.run_state.step = self.history.step
        for prefix in ("", AVERAGED) if self.ema else ("",):
            with self.averaged(bool(prefix)), strategy.eval_mode() as train_module:
                for name, split in self.held_out.items():
                    most = strategy.settings.max_test_samples
                    found = evaluate(
                        train_module, split, strategy.ranks, most, seen=self.seen[name]
                    )
                    results |= {f"{prefix}{name}_{key}": value for key, value in found.items()}
            self.engine.buffers.undo_changes()
        return results

    def _evaluate(self, step: int, epoch: int) -> Record:
        history, strategy, best_model = self.history, self.strategy, self.best_model
        results = self.scores()
        if best_model.is_asked_for:
            best_model.refuse_unknown(results)
        if not results:
            return {}
        history.last_evaluation = {"step": step, "epoch": epoch} | results
        history.evaluations.append(numbers_of(history.last_evaluation))
        if best_model.consider(step, numbers_of(results)):
            with self.averaged(best_model.is_by_average):
                self.best_weights = strategy.snapshot(strategy.weights(), self._has_best_weights)
        if strategy.ranks.is_rank_zero:
            shown = (f"{key} {value:.4f}" for key, value in results.items() if type(value) is float)
            echo(f"{self.label}: epoch {epoch}, step {step}: {', '.join(shown)}")
            if best_model.should_stop:
                echo(f"{self.label}: stopping early, as {best_model.metric} has stopped improving")
        return numbers_of(results)

    def _state(self, last: StepRows, engine: StepEngine) -> dict[str, Named]:
        """Bring the history up to date, and return the tensors of a checkpoint."""
        strategy, saved = self.strategy, saved_buffers(self.strategy.model)
        self.train_step.add_fingerprints()
        self.history.work += self.train_step.work.take()
        self.history.findings = collected()
        buffers = engine.buffers.at_step_start()
        return {
            "model": ((name, buffers.get(name, tensor)) for name, tensor in strategy.weights()),
            "buffers": ((f"model.{name}", b) for name, b in buffers.items() if name not in saved),
            "optimizer": strategy.optimizer_state(),
            "ledger": engine.ledger_state(last).items(),
            "best": self.best_weights.items(),
            "average": self.ema.state() if self.ema else (),
        }
