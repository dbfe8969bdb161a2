"""One training step of a task: forward and backward passes, checks, and the optimizer's update."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from everyrank.core.engine import Groups, StepEngine, Totals
from everyrank.core.fingerprints import as_integers, bit_sum, fingerprint
from everyrank.core.metrics import averages
from everyrank.core.prefetch import MicroBatch
from everyrank.core.sampler import StepRows
from everyrank.data.mixtures import parts_of
from everyrank.strategies.base import Strategy
from everyrank.tasks.base import each_phase, pass_name
from everyrank.tasks.embedding import EmbeddingTask
from everyrank.tasks.specialized import ScheduledTask, generates
from everyrank.train.batches import BatchSampler, to_device
from everyrank.train.checks.in_step import StepChecks
from everyrank.train.history import History
from everyrank.train.loader import MicroBatchLoader
from everyrank.train.rank_stats import RankStats, peak_memory_mb
from everyrank.train.whole_step_loss import embedding_gradients
from everyrank.utils.errors import Diverged
from everyrank.utils.storage import Record

_OUR_COLUMNS = {"step", "epoch", "loss", "grad_norm", "lr", "rows", "count", "fingerprint"}
_OUR_COLUMNS |= {"experiment", "run", "variant"}


class TrainStep:
    def __init__(
        self,
        strategy: Strategy,
        sampler: BatchSampler,
        checks: StepChecks,
        history: History,
        caches: set[str],
    ) -> None:
        self._strategy, self._sampler, self._checks = strategy, sampler, checks
        self._task, self._history = sampler.task, history
        self._ranks, self._settings = ranks, settings = strategy.ranks, strategy.settings
        groups = (ranks.world_group, ranks.dp_group, ranks.tp_rank == 0)
        self.engine = StepEngine(
            strategy.model,
            sampler,
            [part.index["key"] for part in parts_of(sampler.split).values()],
            Groups(*groups, ranks.waiting, lambda: ranks.waited_s),
            settings.seed,
            caches,
            sampler.task.buffer_reductions,
            settings.workers,
        )
        self.engine.use_gradients(strategy.gradient_sum)
        self.engine.balancer.is_enabled &= not strategy.needs_equal_micro_batches
        # Other strategies cannot run a step again: they keep its gradients themselves.
        can_run_again = settings.strategy_spec.is_exact
        self.engine.defer_overflow_check(ranks.device.type != "cpu" and can_run_again)
        self.work = RankStats(ranks, lambda: checks.seconds)
        self.lock, self.is_whole = threading.RLock(), True
        """While `is_whole`, weights, optimizer and history are those of one point in the run."""
        self._unfinished_fingerprints: list[tuple[Record, int, list, list]] = []

    @contextmanager
    def _updating(self) -> Iterator[None]:
        with self.lock:
            self.is_whole = False
            yield
            self.is_whole = True

    def run(
        self,
        step: StepRows,
        loader: MicroBatchLoader,
        wants_stop: Callable[[], bool],
        on_update: Callable[[], None],
    ) -> bool:
        """Add the step to the history, and return whether any rank has been asked to stop."""
        engine, history, task = self.engine, self._history, self._task
        self.work.begin_step()
        local = loader.micro_batches(step)
        count, attach = engine.total_count(local) or 1, None
        task.run_state.step = step.number
        if isinstance(task, EmbeddingTask):
            attach = embedding_gradients(self._strategy, engine, step, local, count)
            local = list(map(attach, local))

        def compute_again(index: int) -> int:
            micro = loader.read_here(step, index)
            return self._checksum_of(step, attach(micro) if attach else micro, count)

        for phase in each_phase(task, first=len(history.phases)):
            totals = self._sum_gradients(step, local, count, loader, wants_stop)
            if not (history.phases and generates(task)):  # New weights would sample otherwise.
                self._checks.cross_check(step.number, local, compute_again)
            numbers = self._measure(step, totals, local, count)
            gradient_bits = bit_sum(self._strategy.local_gradients_once())
            is_last = len(history.phases) + 1 >= len(task.phases)
            with self._updating():
                engine.finish(step, totals, is_last)
                numbers["lr"] = self._update(step, numbers["grad_norm"])
                self.work.add(step.epoch, totals.work, is_last)
                done = {"name": phase, "numbers": numbers, "gradient_bits": gradient_bits}
                history.phases.append(done)
                if is_last:
                    self._record(step, count, totals.inputs)
                    on_update()
        history.training_s += self.work.end_step(step.epoch)
        return totals.stop

    def _backward(self, micro: MicroBatch, count: float, is_last: bool) -> Record:
        """Return the micro-batch's loss and metrics."""
        self._ranks.watchdog.heartbeat()
        batch, micro.on_device = micro.on_device, None
        batch = to_device(micro.batch, self._ranks.device) if batch is None else batch
        loss = self._strategy.backward(batch, 1 / count if micro.rows else 0.0, is_last)
        # A task's metric may not take the name of one of our columns.
        named = {f"task_{k}" if k in _OUR_COLUMNS else k: v for k, v in loss.metrics.items()}
        return {"loss": loss.total} | named

    def _sum_gradients(
        self,
        step: StepRows,
        local: list[MicroBatch],
        count: float,
        loader: MicroBatchLoader,
        wants_stop: Callable[[], bool],
    ) -> Totals:
        engine, is_checked = self.engine, self._checks.cross.is_due(step.number)
        totals: Totals | None = None
        while totals is None:
            for micro in engine.micro_batches(step, local, pass_name(self._task), is_checked):
                metrics = self._backward(micro, count, is_last=micro is local[-1])
                if micro.rows:
                    engine.metrics.add(micro.index, metrics, micro.count)
            self._strategy.finish_gradients()
            loader.prefetch_after(step)
            self._task.run_state.step = step.number
            totals = engine.reduce(wants_stop(), peak_memory_mb(self._ranks.device))
        self._strategy.drop_other_phases_gradients()
        return totals

    def _checksum_of(self, step: StepRows, micro: MicroBatch, count: float) -> int:
        backward = partial(self._backward, micro, count, is_last=True)
        with self._strategy.gradients_set_aside():
            return self.engine.dry_run(step, micro, pass_name(self._task), backward)

    def _measure(
        self, step: StepRows, totals: Totals, local: list[MicroBatch], count: float
    ) -> Record:
        strategy, metrics = self._strategy, averages(totals.metrics)
        loss, norm = metrics.pop("loss") or 0.0, strategy.gradient_norm()
        if not math.isfinite(norm + loss):
            raise Diverged(
                f"step {step.number}: the loss or the gradient is not finite. Lower "
                "optimizer.lr or scale the inputs. Earlier checkpoints are untouched."
            )
        batches = {micro.index: micro.batch for micro in local if micro.rows}
        self._checks.run(step, batches, count, loss, norm)
        if trace := self.engine.trace:
            trace.add_all("gradient", reversed(strategy.full_gradients().items()))
        return {"loss": loss, "grad_norm": norm} | dict(sorted(metrics.items()))

    def _update(self, step: StepRows, norm: float) -> float:
        """Clip the gradient and step the optimizer. Return the learning rate."""
        task, settings = self._task, self._settings
        share = settings.schedule.factor**self._history.lr_drops

        def lr_for(peak: float) -> float:
            return task.lr_at_step(peak, step.number, self._sampler.steps) * share

        if isinstance(task, ScheduledTask):
            lr = float(self._strategy.optimizer.param_groups[0]["lr"])
        else:
            lr = lr_for(settings.optimizer.lr)
            self._strategy.set_learning_rates(lr_for)
        clip = settings.clip_norm
        self._strategy.update(clip / norm if clip and norm > clip else 1.0)
        return lr

    def _record(self, step: StepRows, count: float, inputs: int) -> None:
        history = self._history
        phases, history.phases = history.phases, []
        each = [phase["numbers"] for phase in phases]
        record: Record = {"step": step.number, "epoch": step.epoch}
        record |= {"loss": sum(numbers["loss"] for numbers in each)}
        record |= {"grad_norm": math.hypot(*(numbers["grad_norm"] for numbers in each))}
        record |= {"lr": each[0]["lr"], "rows": step.size, "count": count}
        for phase, numbers in zip(phases, each, strict=True):
            prefix = phase["name"] and f"{phase['name']}_"
            record |= {prefix + name: value for name, value in numbers.items() if name != "lr"}
        gradient_bits = [bits for phase in phases for bits in phase["gradient_bits"]]
        weight_bits = bit_sum(self._strategy.local_weights_once())
        self._unfinished_fingerprints.append((record, inputs, gradient_bits, weight_bits))
        history.steps.append(record)
        history.step, history.awaits_evaluation = step.number, True

    def add_fingerprints(self) -> None:
        """Complete the records so far. This waits for the device and the ranks, so do it seldom."""
        steps, self._unfinished_fingerprints = self._unfinished_fingerprints, []
        sums = torch.tensor(as_integers([bits for step in steps for bits in step[2:]]))
        if not self._strategy.is_replicated:
            self._ranks.all_reduce(sums, self._ranks.world_group)
        for (record, inputs, *_), pair in zip(steps, sums.view(-1, 2).tolist(), strict=True):
            record["fingerprint"] = fingerprint(inputs, *pair)
        for phase in self._history.phases:
            phase["gradient_bits"] = as_integers([phase["gradient_bits"]])
