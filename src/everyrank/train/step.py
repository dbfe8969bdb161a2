"""One training step of a task: forward and backward passes, checks, and the optimizer's update."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from everyrank.core.engine import Groups, StepEngine, Totals
from everyrank.core.fingerprints import as_integers, bit_sum, fingerprint
from everyrank.core.metrics import averages
from everyrank.core.prefetch import MicroBatch
from everyrank.core.sampler import StepRows
from everyrank.data.mixtures import parts_of
from everyrank.strategies.base import Strategy
from everyrank.tasks.embedding import EmbeddingTask
from everyrank.train.batches import BatchSampler, to_device
from everyrank.train.checks.in_step import StepChecks
from everyrank.train.loader import MicroBatchLoader
from everyrank.train.whole_step_loss import attach_embedding_gradients
from everyrank.utils.errors import TrainingError
from everyrank.utils.storage import Record

_OUR_COLUMNS = {"step", "epoch", "loss", "grad_norm", "lr", "rows", "count", "fingerprint"}
_OUR_COLUMNS |= {"experiment", "run", "variant"}


@dataclass
class Outcome:
    record: Record
    """The step's row of the `steps` table, the same on every rank."""
    local_rows: int
    local_count: float
    local_loss_sum: float
    stop: bool
    """Whether any rank has been asked to stop."""


class TrainStep:
    def __init__(
        self, strategy: Strategy, sampler: BatchSampler, checks: StepChecks, caches: set[str]
    ) -> None:
        self._strategy, self._sampler, self._checks = strategy, sampler, checks
        self._ranks, self._settings = ranks, settings = strategy.ranks, strategy.settings
        self.engine = StepEngine(
            strategy.model,
            sampler,
            [part.index["key"] for part in parts_of(sampler.split).values()],
            Groups(ranks.world_group, ranks.dp_group, ranks.tp_rank == 0, ranks.waiting),
            settings.seed,
            caches,
            sampler.task.buffer_reductions,
        )
        self.engine.use_gradients(strategy.gradient_sum)
        # Other strategies cannot run a step again: they keep its gradients themselves.
        can_run_again = settings.strategy_spec.is_exact
        self.engine.defer_overflow_check(ranks.device.type != "cpu" and can_run_again)
        self._unfinished_fingerprints: list[tuple[Record, int, list, list]] = []

    def run(
        self, step: StepRows, loader: MicroBatchLoader, wants_stop: Callable[[], bool]
    ) -> Outcome:
        strategy, engine = self._strategy, self.engine
        local = loader.micro_batches(step)
        local_count = sum(micro.count for micro in local)
        count = engine.total_count(local) or 1
        if isinstance(self._sampler.task, EmbeddingTask):
            attach_embedding_gradients(strategy, engine, step, local, count)

        totals: Totals | None = None
        while totals is None:
            self._forward_and_backward(step, local, count)
            loader.prefetch_after(step)
            totals = engine.reduce(wants_stop())

        metrics = averages(totals.metrics)
        loss, norm = metrics.pop("loss") or 0.0, strategy.gradient_norm()
        if not math.isfinite(norm + loss):
            raise TrainingError(
                f"step {step.number}: the loss or the gradient is not finite. Lower "
                "optimizer.lr or scale the inputs. Earlier checkpoints are untouched."
            )
        batches = {micro.index: micro.batch for micro in local if micro.rows}
        self._checks.run(step, batches, count, loss, norm)
        gradient_bits = bit_sum(strategy.local_gradients_once())
        if engine.trace:
            engine.trace.add_all("gradient", reversed(strategy.full_gradients().items()))

        engine.finish(step, totals)
        lr = self._update(step, norm)
        record = {"step": step.number, "epoch": step.epoch, "loss": loss, "grad_norm": norm}
        record |= {"lr": lr, "rows": step.size, "count": count} | dict(sorted(metrics.items()))
        weight_bits = bit_sum(strategy.local_weights_once())
        self._unfinished_fingerprints.append((record, totals.inputs, gradient_bits, weight_bits))
        local_rows, loss_sum = (
            sum(micro.rows for micro in local),
            engine.metrics.local_total("loss"),
        )
        return Outcome(record, local_rows, local_count, loss_sum, totals.stop)

    def _forward_and_backward(self, step: StepRows, local: list[MicroBatch], count: float) -> None:
        for micro in self.engine.micro_batches(step, local):
            self._ranks.watchdog.heartbeat()
            batch, micro.on_device = micro.on_device, None
            batch = to_device(micro.batch, self._ranks.device) if batch is None else batch
            weight = 1 / count if micro.rows else 0.0
            loss = self._strategy.backward(batch, weight, last=micro is local[-1])
            if micro.rows:
                # A task's metric may not take the name of one of our columns.
                named = {
                    f"task_{k}" if k in _OUR_COLUMNS else k: v for k, v in loss.metrics.items()
                }
                self.engine.metrics.add(micro.index, {"loss": loss.total} | named, micro.count)
        self._strategy.finish_gradients()

    def _update(self, step: StepRows, norm: float) -> float:
        """Clip the gradient and step the optimizer. Return the learning rate."""

        def lr_for(peak: float) -> float:
            return self._sampler.task.lr_at_step(peak, step.number, self._sampler.steps)

        clip = self._settings.clip_norm
        self._strategy.update(lr_for, clip / norm if clip and norm > clip else 1.0)
        return lr_for(self._settings.optimizer.lr)

    def add_fingerprints(self) -> None:
        """Complete the records so far. This waits for the device and the ranks, so do it seldom."""
        steps, self._unfinished_fingerprints = self._unfinished_fingerprints, []
        sums = torch.tensor(as_integers([bits for step in steps for bits in step[2:]]))
        self._ranks.all_reduce(sums, self._ranks.world_group)
        for (record, inputs, *_), pair in zip(steps, sums.view(-1, 2).tolist(), strict=True):
            record["fingerprint"] = fingerprint(inputs, *pair)
