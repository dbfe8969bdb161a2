"""The training loop that every task and strategy goes through."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from everyrank.checks.ledger import Ledger
from everyrank.checks.parity import Parity
from everyrank.parallel.strategy import Strategy
from everyrank.progress import Progress, say, warn
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record
from everyrank.training.batches import Timetable
from everyrank.training.checkpoints import Checkpoint
from everyrank.training.evaluation import evaluate
from everyrank.training.history import History, WorkLog
from everyrank.training.step import Stepper
from everyrank.training.trackers import Track


@dataclass
class Loop:
    label: str
    strategy: Strategy
    splits: dict[str, ShardDataset]
    timetable: Timetable
    history: History
    ledger: Ledger
    parity: Parity
    best_weights: dict[str, Tensor]
    save: Callable[[Checkpoint], None]
    wants_stop: Callable[[], bool]

    def run(self, track: Track) -> bool:
        """Train to the last step and return True, or checkpoint and return False when told to."""
        ranks, settings, history = self.strategy.ranks, self.strategy.settings, self.history
        done, steps = len(history.steps), self.timetable.steps
        stepper = Stepper(self.strategy, self.splits["train"], steps, self.ledger, self.parity)
        work = WorkLog(ranks, history)
        progress = Progress(self.label, steps, "step", done, shown=ranks.leads)
        task = self.strategy.objective.task
        if done == 0 and task.evaluates_at_start:
            track(0, self._evaluate(0, 0))
        for number in range(done + 1, steps + 1):
            started, waited = time.perf_counter() - self.parity.seconds, ranks.waited_s
            step = self.timetable.step(number)
            outcome = stepper.run(step, self.wants_stop)
            seconds = time.perf_counter() - self.parity.seconds - started
            work.add(outcome, seconds, ranks.waited_s - waited)
            history.training_s += seconds
            history.steps.append(outcome.record)
            track(number, outcome.record)
            shown = "reward" if "reward" in outcome.record else "loss"
            progress.advance(note=f"{shown} {outcome.record[shown]:.4f}")
            if ranks.leads and (advice := task.advise(history.steps)):
                warn(f"{self.label}: {advice}")

            if step.ends_epoch:
                history.epochs.append(self.ledger.close_epoch(step))
            every = settings.evaluate_every
            due = step.ends_epoch if every is None else every and number % every == 0
            if due or number == steps:
                track(number, self._evaluate(number, step.epoch))
            if outcome.stop or number == steps or number % settings.checkpoint_every == 0:
                work.settle()
                self._checkpoint()
            if outcome.stop and number < steps:
                return False
        return True

    def _evaluate(self, step: int, epoch: int) -> Record:
        history = self.history
        results: Record = {
            f"{name}_{key}": value
            for name, split in self.splits.items()
            if name != "train"
            for key, value in evaluate(self.strategy, split).items()
        }
        if not results:
            return {}
        # Lists, such as a confusion matrix, are kept for the latest evaluation only.
        history.evaluations[-1:] = [numbers_of(entry) for entry in history.evaluations[-1:]]
        history.evaluations.append({"step": step, "epoch": epoch} | results)
        if self.strategy.ranks.leads:
            shown = (f"{key} {value:.4f}" for key, value in results.items() if type(value) is float)
            say(f"{self.label}: epoch {epoch}, step {step}: {', '.join(shown)}")
        loss = results.get("validation_loss", results.get("test_loss"))
        to_beat = history.best["loss"] if history.best else math.inf
        if self.strategy.settings.keep_best and loss is not None and loss < to_beat:
            history.best = {"step": step, "loss": loss}
            self.best_weights = self.strategy.whole_weights()
        return numbers_of(results)

    def _checkpoint(self) -> None:
        tensors = {
            "model": self.strategy.whole_weights(),
            "optimizer": self.strategy.whole_optimizer_state(),
            "ledger": self.ledger.state(),
            "best": self.best_weights,
        }
        if self.strategy.ranks.leads:
            self.save(Checkpoint({"history": vars(self.history)}, tensors))


def numbers_of(record: Record) -> Record:
    return {key: value for key, value in record.items() if isinstance(value, int | float)}
