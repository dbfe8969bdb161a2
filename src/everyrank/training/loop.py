"""The training loop that every task and strategy goes through."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext

from everyrank.exact.ledger import Ledger
from everyrank.exact.modules import saved_buffers
from everyrank.parallel.strategy import Named, Strategy, Tensors
from everyrank.progress import Progress, say, warn
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record
from everyrank.training.average import MovingAverage
from everyrank.training.batches import Timetable
from everyrank.training.caches import cache_buffers
from everyrank.training.checkpoint_writer import CheckpointWriter
from everyrank.training.checkpoints import Loaded
from everyrank.training.evaluation import evaluate
from everyrank.training.exactly_once import close_epoch
from everyrank.training.history import History, numbers_of
from everyrank.training.selection import AVERAGED, Selection
from everyrank.training.step import Stepper
from everyrank.training.step_checks import StepChecks
from everyrank.training.supply import Supply
from everyrank.training.trackers import Track
from everyrank.training.work import WorkLog


class Loop:
    def __init__(
        self,
        label: str,
        strategy: Strategy,
        splits: dict[str, ShardDataset],
        timetable: Timetable,
        precision: str,
        resumed: Loaded | None,
    ) -> None:
        self.label, self.strategy, self.timetable = label, strategy, timetable
        self._held_out = {name: split for name, split in splits.items() if name != "train"}
        ranks, settings = strategy.ranks, strategy.settings
        self.history = resumed.history if resumed else History()
        self.ledger = Ledger(timetable.split.index["key"], ranks.data_group, ranks.waiting)
        caches = cache_buffers(strategy, timetable)
        self.checks = StepChecks(strategy, timetable.split, precision, self.history, caches)
        self.stepper = Stepper(strategy, timetable, self.ledger, self.checks, caches)
        self.selection = Selection(settings, self.history, self._held_out)
        self.average = MovingAverage(strategy, settings.ema) if settings.ema else None
        self.best_weights: Tensors = {}
        if resumed:
            self._load(resumed)

    def _load(self, resumed: Loaded) -> None:
        strategy, stored = self.strategy, resumed.tensors
        strategy.load_optimizer_state(stored["optimizer"])
        strategy.load_state(resumed.record.get("strategy", {}))
        self.ledger.load(dict(stored["ledger"]))
        if best := stored["best"]:
            self.best_weights = strategy.snapshot(
                (name, best.cut_like(name, like))
                for name, like in strategy.weights()
                if name in best
            )
        if self.average:
            self.average.load(stored["average"])

    @property
    def _has_ended(self) -> bool:
        return self.history.step >= self.timetable.steps or self.selection.has_run_out

    def run(self, track: Track, writer: CheckpointWriter, wants_stop: Callable[[], bool]) -> bool:
        """Train to the end and return True, or checkpoint and return False when told to."""
        history = self.history
        if not self._has_ended:
            history.world_sizes.append(self.strategy.ranks.size)
        if history.step == 0 and self.strategy.objective.task.evaluates_at_start:
            track(0, self._evaluate(0, 0))
        elif history.step == 0 and self.selection.is_asked_for:
            self.selection.refuse_unknown(self._scores())  # Now, not after the first epoch.
        with closing(Supply(self.strategy, self.timetable, history.step + 1)) as supply:
            self._train(supply, track, writer, wants_stop)
        writer.wait()
        return self._has_ended

    def _train(
        self, supply: Supply, track: Track, writer: CheckpointWriter, wants_stop: Callable[[], bool]
    ) -> None:
        ranks, settings, history = self.strategy.ranks, self.strategy.settings, self.history
        steps, task, work = self.timetable.steps, self.strategy.objective.task, WorkLog(ranks)
        progress = Progress(self.label, steps, "step", history.step, shown=ranks.leads)
        while not self._has_ended:
            started, waited = time.perf_counter() - self.checks.seconds, ranks.waited_s
            step = self.timetable.step(number := history.step + 1)
            outcome = self.stepper.run(step, supply, wants_stop)
            if self.average:
                self.average.update(number)
            seconds = time.perf_counter() - self.checks.seconds - started
            work.add(outcome, seconds, ranks.waited_s - waited)
            history.training_s += seconds
            history.steps.append(outcome.record)
            history.step = number
            track(number, outcome.record)
            progress.advance(note=f"{task.headline} {outcome.record[task.headline]:.4f}")
            if ranks.leads and (advice := task.advise(history.steps)):
                warn(f"{self.label}: {advice}")

            if step.ends_epoch:
                history.epochs.append(close_epoch(self.ledger, self.timetable, step))
            every = settings.evaluate_every
            due = step.ends_epoch if every is None else every and number % every == 0
            if due or number == steps:
                track(number, self._evaluate(number, step.epoch))
            if outcome.stop or self._has_ended or number % settings.checkpoint_every == 0:
                history.work += work.settle()
                writer.write(self.strategy, self._state(), history)
            if outcome.stop:
                return

    def averaged(self, wanted: bool = True) -> AbstractContextManager[None]:
        return self.average.in_the_model() if self.average and wanted else nullcontext()

    def _scores(self) -> Record:
        results: Record = {}
        for prefix in ("", AVERAGED) if self.average else ("",):
            with self.averaged(bool(prefix)):
                for name, split in self._held_out.items():
                    found = evaluate(self.strategy, split).items()
                    results |= {f"{prefix}{name}_{key}": value for key, value in found}
        return results

    def _evaluate(self, step: int, epoch: int) -> Record:
        history, strategy, selection = self.history, self.strategy, self.selection
        results = self._scores()
        if selection.is_asked_for:
            selection.refuse_unknown(results)
        if not results:
            return {}
        history.last_evaluation = {"step": step, "epoch": epoch} | results
        history.evaluations.append(numbers_of(history.last_evaluation))
        if selection.consider(step, numbers_of(results)):
            with self.averaged(selection.is_by_average):
                self.best_weights = strategy.snapshot(strategy.weights())
        if strategy.ranks.leads:
            shown = (f"{key} {value:.4f}" for key, value in results.items() if type(value) is float)
            say(f"{self.label}: epoch {epoch}, step {step}: {', '.join(shown)}")
            if selection.has_run_out:
                say(f"{self.label}: stopping early, as {selection.metric} has stopped improving")
        return numbers_of(results)

    def _state(self) -> dict[str, Named]:
        strategy, saved = self.strategy, saved_buffers(self.strategy.model)
        buffers = self.stepper.buffers.tracked().items()
        return {
            "model": strategy.weights(),
            "buffers": ((f"model.{name}", b) for name, b in buffers if name not in saved),
            "optimizer": strategy.optimizer_state(),
            "ledger": self.ledger.state().items(),
            "best": self.best_weights.items(),
            "average": self.average.state() if self.average else (),
        }
