"""The training loop that every task and strategy goes through."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

from everyrank.core.buffers import saved_buffers
from everyrank.core.sampler import StepRows
from everyrank.core.trace import StepTrace
from everyrank.data.mixtures import Split
from everyrank.data.shards.codec import KEY
from everyrank.strategies.base import Named, Strategy, Tensors
from everyrank.tasks.specialized import FineTuningTask, RolloutTask
from everyrank.train.batches import BatchSampler, read_rows
from everyrank.train.best_model import AVERAGED, BestModel
from everyrank.train.checkpoint.files import Loaded
from everyrank.train.checkpoint.writer import CheckpointWriter
from everyrank.train.checks.in_step import StepChecks
from everyrank.train.ema import WeightEma
from everyrank.train.evaluation import evaluate
from everyrank.train.history import History, numbers_of
from everyrank.train.leaks import Seen
from everyrank.train.loader import MicroBatchLoader
from everyrank.train.model_factory import cache_buffers
from everyrank.train.rank_stats import RankStats
from everyrank.train.step import TrainStep
from everyrank.train.trackers import Track
from everyrank.utils.findings import collected, keep
from everyrank.utils.findings.training import ADVICE
from everyrank.utils.progress import Progress, echo
from everyrank.utils.storage import Record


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
        self.checks = StepChecks(strategy, sampler.split, precision, self.history, caches)
        self.train_step = TrainStep(strategy, sampler, self.checks, caches)
        self.engine = self.train_step.engine
        self.best_model = BestModel(settings, self.history)
        self.ema = WeightEma(strategy, settings.ema) if settings.ema else None
        self.best_weights: Tensors = {}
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
            self.best_weights = strategy.snapshot(
                (name, best.cut_like(name, like))
                for name, like in strategy.weights()
                if name in best
            )
        if self.ema:
            self.ema.load(stored["average"])

    @property
    def _has_ended(self) -> bool:
        return self.history.step >= self.sampler.steps or self.best_model.should_stop

    def run(self, track: Track, writer: CheckpointWriter, wants_stop: Callable[[], bool]) -> bool:
        """Train to the end and return True, or checkpoint and return False when told to."""
        history, task = self.history, self.strategy.train_module.task
        if not self._has_ended:
            history.world_sizes.append(self.strategy.ranks.size)
        elif last := history.last_evaluation:  # The checkpoint may be of a release with fewer.
            history.last_evaluation = last | self.scores()
            history.evaluations[-1:] = [numbers_of(history.last_evaluation)]
        if history.step == 0 and isinstance(task, FineTuningTask) and task.evaluates_at_start:
            track(0, self._evaluate(0, 0))
        elif history.step == 0 and self.best_model.is_asked_for:
            self.best_model.refuse_unknown(self.scores())  # Now, not after the first epoch.
        with closing(MicroBatchLoader(self.strategy, self.sampler, history.step + 1)) as loader:
            self._train(loader, track, writer, wants_stop)
        writer.wait()
        return self._has_ended

    def _train(
        self,
        loader: MicroBatchLoader,
        track: Track,
        writer: CheckpointWriter,
        wants_stop: Callable[[], bool],
    ) -> None:
        ranks, settings, history = self.strategy.ranks, self.strategy.settings, self.history
        steps, work = self.sampler.steps, RankStats(ranks)
        progress = Progress(self.label, steps, "step", history.step, shown=ranks.is_rank_zero)
        while not self._has_ended:
            started, waited = time.perf_counter() - self.checks.seconds, ranks.waited_s
            step = self.sampler.step(number := history.step + 1)
            with self._tracing(step) if number == self.trace_step else nullcontext():
                outcome = self.train_step.run(step, loader, wants_stop)
            if self.ema:
                self.ema.update(number)
            seconds = time.perf_counter() - self.checks.seconds - started
            work.add(outcome, seconds, ranks.waited_s - waited)
            history.training_s += seconds
            history.steps.append(outcome.record)
            history.step = number
            track(number, outcome.record)
            self._show_progress(progress)

            if step.ends_epoch:
                history.epochs.append(self.close_epoch(step))
            every = settings.evaluate_every
            due = step.ends_epoch if every is None else every and number % every == 0
            if due or number == steps:
                track(number, self._evaluate(number, step.epoch))
            saves = number % settings.checkpoint_every == 0 or number == writer.stable_until
            if saves or outcome.stop or self._has_ended:
                self.train_step.add_fingerprints()
                history.work += work.gather_and_reset()
                history.findings = collected()
                # An evaluation that only a last step gets may have changed the best weights.
                has_extra_best = number == steps and not due and settings.keep_best
                is_shared = number <= writer.stable_until and not has_extra_best
                writer.write(self.strategy, self._state(step), history, is_shared)
            if outcome.stop:
                return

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
        progress.advance(note=f"{headline} {steps[-1][headline]:.4f}")
        is_rank_zero = self.strategy.ranks.is_rank_zero
        if is_rank_zero and isinstance(task, RolloutTask) and (advice := task.advise(steps)):
            ADVICE.report(advice)

    def close_epoch(self, last: StepRows) -> Record:
        found, settings = self.engine.close_epoch(last), self.strategy.settings
        if settings.is_mixture:
            each = found.pop("datasets", [dict(found)])
            found["datasets"] = dict(zip(settings.dataset_names, each, strict=True))
        return {"epoch": last.epoch, "complete": last.ends_epoch} | found

    def buffers(self) -> Tensors:
        return self.engine.buffers.tracked()

    def averaged(self, wanted: bool = True) -> AbstractContextManager[None]:
        return self.ema.in_the_model() if self.ema and wanted else nullcontext()

    @property
    def leads_with_best(self) -> bool:
        """Early stopping goes on past the weights that it chooses, only to be sure of them."""
        return bool(self.strategy.settings.early_stopping and self.history.best)

    def scores(self) -> Record:
        strategy, results = self.strategy, Record()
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
                self.best_weights = strategy.snapshot(strategy.weights())
        if strategy.ranks.is_rank_zero:
            shown = (f"{key} {value:.4f}" for key, value in results.items() if type(value) is float)
            echo(f"{self.label}: epoch {epoch}, step {step}: {', '.join(shown)}")
            if best_model.should_stop:
                echo(f"{self.label}: stopping early, as {best_model.metric} has stopped improving")
        return numbers_of(results)

    def _state(self, last: StepRows) -> dict[str, Named]:
        strategy, saved = self.strategy, saved_buffers(self.strategy.model)
        buffers = self.engine.buffers.tracked().items()
        return {
            "model": strategy.weights(),
            "buffers": ((f"model.{name}", b) for name, b in buffers if name not in saved),
            "optimizer": strategy.optimizer_state(),
            "ledger": self.engine.ledger_state(last).items(),
            "best": self.best_weights.items(),
            "average": self.ema.state() if self.ema else (),
        }
