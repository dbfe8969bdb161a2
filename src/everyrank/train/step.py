"""One step: prepare each micro-batch alone, add up the counts, then compute the losses."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from everyrank.core.buffers import BufferChanges
from everyrank.core.engine import StepSum, Totals
from everyrank.core.ledger import Ledger
from everyrank.core.metrics import MetricSums, averages
from everyrank.core.seeding import seed_everything
from everyrank.strategies.base import Strategy
from everyrank.train.batches import BatchSampler, Step, to_device
from everyrank.train.checks.in_step import StepChecks
from everyrank.train.prefetcher import MicroBatch, Prefetcher
from everyrank.utils.errors import TrainingError
from everyrank.utils.storage import Record


@dataclass
class Outcome:
    record: Record
    """The step's row of the `steps` table, the same on every rank."""
    own_rows: int
    own_count: int
    own_loss_sum: float
    stop: bool
    """Whether any rank has been asked to stop."""


class TrainStep:
    def __init__(
        self,
        strategy: Strategy,
        sampler: BatchSampler,
        ledger: Ledger,
        checks: StepChecks,
        caches: set[str],
    ) -> None:
        self._strategy, self._sampler = strategy, sampler
        self._ledger, self._checks = ledger, checks
        self._ranks, self._settings = ranks, settings = strategy.ranks, strategy.settings
        self.buffers = BufferChanges(strategy.model, ranks.dp_group, ranks.waiting, caches)
        is_tp_rank_zero = ranks.tp_rank == 0
        metrics = MetricSums(
            settings.micro_batches, ranks.world_group, ranks.waiting, is_tp_rank_zero
        )
        self._sum = StepSum(
            strategy.gradient_sum, self.buffers, metrics, ranks.world_group, ranks.waiting
        )
        # Other strategies cannot run a step again: they keep its gradients themselves.
        self._sum.hope(ranks.device.type != "cpu" and settings.strategy_spec.is_exact)

    def _run_passes(self, step: Step, passes: list[MicroBatch], count: int) -> None:
        step_rows = sum(map(len, step.micro_batches))
        for micro in passes:
            self._ranks.watchdog.heartbeat()
            batch, micro.on_device = micro.on_device, None
            batch = to_device(micro.batch, self._ranks.device) if batch is None else batch
            seed_everything(self._settings.seed, step.number, micro.slot, "loss")
            weight = 1 / count if micro.rows else 0.0
            loss = self._strategy.backward(batch, weight, last=micro is passes[-1])
            self._sum.collect(micro.rows / step_rows)
            if micro.rows:
                self._sum.metrics.add(micro.slot, {"loss": loss.total, **loss.metrics}, micro.count)
        self._strategy.finish_gradients()

    def run(self, step: Step, prefetcher: Prefetcher, wants_stop: Callable[[], bool]) -> Outcome:
        strategy, task = self._strategy, self._strategy.train_module.task
        passes = prefetcher.passes(step)
        mine = [micro for micro in passes if micro.rows]
        own_count = sum(micro.count for micro in mine)
        count = max(1, int(self._ranks.all_reduce(torch.tensor(own_count))))
        totals: Totals | None = None
        while totals is None:
            self._run_passes(step, passes, count)
            prefetcher.look_ahead(step)
            totals = self._sum.finish(wants_stop())
        for micro in mine:
            self._ledger.record(micro.used)

        means = dict(sorted(averages(totals.metrics).items()))
        norm = strategy.gradient_norm()
        if not math.isfinite(norm + means["loss"]):
            raise TrainingError(
                f"step {step.number}: the loss or the gradient is not finite. Lower "
                "optimizer.lr or scale the inputs. Earlier checkpoints are untouched."
            )
        self._checks.make(step, {m.slot: m.batch for m in mine}, count, means["loss"], norm)

        def lr_for(peak: float) -> float:
            return task.lr_at_step(peak, step.number, self._sampler.steps)

        seed_everything(self._settings.seed, step.number, "update")
        clip = self._settings.clip_norm
        strategy.update(lr_for, clip / norm if clip and norm > clip else 1.0)
        self.buffers.apply(step.number, totals.buffers)
        record = {"step": step.number, "epoch": step.epoch, "loss": means.pop("loss")}
        record |= {"grad_norm": norm, "lr": lr_for(self._settings.optimizer.lr)}
        return Outcome(
            record | {"rows": sum(map(len, step.micro_batches)), "count": count} | means,
            own_rows=sum(micro.rows for micro in mine),
            own_count=own_count,
            own_loss_sum=self._sum.metrics.local_total("loss"),
            stop=totals.stop,
        )
