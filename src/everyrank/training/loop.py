"""The training loop that every task and strategy goes through."""

import math
import time
from collections.abc import Callable

from everyrank.exact.ledger import Ledger
from everyrank.parallel.strategy import Strategy, Tensors
from everyrank.progress import Progress, say, warn
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record
from everyrank.training.batches import Timetable
from everyrank.training.caches import cache_buffers
from everyrank.training.checkpoints import Checkpoint
from everyrank.training.evaluation import evaluate
from everyrank.training.exactly_once import close_epoch
from everyrank.training.history import History, numbers_of
from everyrank.training.step import Stepper
from everyrank.training.step_checks import StepChecks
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
        resumed: Checkpoint | None,
    ) -> None:
        self.label, self.strategy, self.timetable = label, strategy, timetable
        self._held_out = {name: split for name, split in splits.items() if name != "train"}
        ranks = strategy.ranks
        self.history = resumed.history if resumed else History()
        self.ledger = Ledger(timetable.split.index["key"], ranks.data_group, ranks.waiting)
        caches = cache_buffers(strategy, timetable)
        self.checks = StepChecks(strategy, timetable.split, precision, self.history, caches)
        self.stepper = Stepper(strategy, timetable, self.ledger, self.checks, caches)
        self.best_weights: Tensors = {}
        if resumed:
            strategy.load_optimizer_state(resumed.tensors["optimizer"])
            strategy.load_state(resumed.record.get("strategy", {}))
            self.ledger.load(resumed.tensors["ledger"])
            self.best_weights = resumed.tensors["best"]

    def run(
        self, track: Track, save: Callable[[Checkpoint], None], wants_stop: Callable[[], bool]
    ) -> bool:
        """Train to the last step and return True, or checkpoint and return False when told to."""
        ranks, settings, history = self.strategy.ranks, self.strategy.settings, self.history
        steps, task, work = self.timetable.steps, self.strategy.objective.task, WorkLog(ranks)
        progress = Progress(self.label, steps, "step", history.step, shown=ranks.leads)
        if history.step < steps:
            history.world_sizes.append(ranks.size)
        if history.step == 0 and task.evaluates_at_start:
            track(0, self._evaluate(0, 0))
        for number in range(history.step + 1, steps + 1):
            started, waited = time.perf_counter() - self.checks.seconds, ranks.waited_s
            step = self.timetable.step(number)
            outcome = self.stepper.run(step, wants_stop)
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
            if outcome.stop or number == steps or number % settings.checkpoint_every == 0:
                history.work += work.settle()
                self._checkpoint(save)
            if outcome.stop and number < steps:
                return False
        return True

    def _evaluate(self, step: int, epoch: int) -> Record:
        history = self.history
        results: Record = {
            f"{name}_{key}": value
            for name, split in self._held_out.items()
            for key, value in evaluate(self.strategy, split).items()
        }
        if not results:
            return {}
        history.last_evaluation = {"step": step, "epoch": epoch} | results
        history.evaluations.append(numbers_of(history.last_evaluation))
        if self.strategy.ranks.leads:
            shown = (f"{key} {value:.4f}" for key, value in results.items() if type(value) is float)
            say(f"{self.label}: epoch {epoch}, step {step}: {', '.join(shown)}")
        loss = results.get("validation_loss", results.get("test_loss"))
        to_beat = history.best["loss"] if history.best else math.inf
        if self.strategy.settings.keep_best and loss is not None and loss < to_beat:
            history.best = {"step": step, "loss": loss}
            self.best_weights = self.strategy.whole_weights()
        return numbers_of(results)

    def _checkpoint(self, save: Callable[[Checkpoint], None]) -> None:
        strategy = self.strategy
        tensors = {
            "model": strategy.whole_weights(),
            "buffers": strategy.whole_unsaved_buffers(self.stepper.buffers.tracked()),
            "optimizer": strategy.whole_optimizer_state(),
            "ledger": self.ledger.state(),
            "best": self.best_weights,
        }
        record = {"strategy": strategy.state(), "time": time.time()}
        strategy.ranks.on_leader(lambda: save(Checkpoint(record, tensors, self.history)))
