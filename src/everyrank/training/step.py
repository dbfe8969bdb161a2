"""One step: prepare each micro-batch alone, add up the counts, then compute the losses."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from everyrank.checks.ledger import Ledger
from everyrank.checks.parity import Parity
from everyrank.errors import TrainingError
from everyrank.parallel.buffers import BufferChanges
from everyrank.parallel.optimizers import learning_rate
from everyrank.parallel.strategy import Strategy
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record
from everyrank.tasks.base import Row
from everyrank.training.batches import Step, read_rows, seed_everything, to_device


@dataclass
class MicroBatch:
    slot: int
    """Its place in the step."""
    rows: list[Row]
    batch: Any
    count: int


@dataclass
class Outcome:
    record: Record
    """The step's row of the `steps` table, the same on every rank."""
    own_rows: int
    own_count: int
    own_loss_sum: float
    stop: bool
    """Whether any rank has been asked to stop."""


class Stepper:
    def __init__(
        self, strategy: Strategy, split: ShardDataset, steps: int, ledger: Ledger, parity: Parity
    ) -> None:
        self._strategy, self._split, self._steps = strategy, split, steps
        self._ledger, self._parity = ledger, parity
        self._ranks, self._settings = strategy.ranks, strategy.settings
        self._task = strategy.objective.task
        self._buffers = BufferChanges(strategy.model, strategy.ranks)

    def _prepare(self, step: Step, slot: int) -> MicroBatch:
        self._ranks.watchdog.beat()
        rows = read_rows(self._split, step.rows, step.micro_batches[slot])
        seed_everything(self._settings.seed, step.number, slot, "prepare")
        batch = self._task.prepare(rows, training=True)
        return MicroBatch(slot, rows, batch, self._task.count(batch, len(rows)))

    def _passes(self, step: Step, mine: list[MicroBatch], count: int) -> dict[int, dict[str, Any]]:
        """Run this rank's micro-batches, and return the sums of each."""
        ranks, strategy = self._ranks, self._strategy
        passes = [(micro, True) for micro in mine]
        if strategy.in_lockstep and len(mine) * ranks.data_size < len(step.micro_batches):
            passes.append((mine[0] if mine else self._prepare(step, 0), False))
        step_rows, sums = sum(map(len, step.micro_batches)), {}
        for number, (micro, counts) in enumerate(passes, 1):
            ranks.watchdog.beat()
            batch = to_device(micro.batch, ranks.device)
            seed_everything(self._settings.seed, step.number, micro.slot, "loss")
            loss = strategy.backward(batch, counts / count, last=number == len(passes))
            self._buffers.collect(counts * len(micro.rows) / step_rows)
            if counts:
                self._ledger.record(micro.rows)
                sums[micro.slot] = {"loss": loss.total, **loss.metrics}
        strategy.finish_gradients()
        with torch.no_grad():
            return {slot: {k: float(v) for k, v in part.items()} for slot, part in sums.items()}

    def run(self, step: Step, wants_stop: bool) -> Outcome:
        ranks, strategy = self._ranks, self._strategy
        slots = range(ranks.data_rank, len(step.micro_batches), ranks.data_size)
        mine = [self._prepare(step, slot) for slot in slots]
        own_count = sum(micro.count for micro in mine)
        count = max(1, int(ranks.add_up(torch.tensor(own_count))))

        own_sums = self._passes(step, mine, count)
        gathered = ranks.gather((own_sums if ranks.tensor_rank == 0 else {}, wants_stop))
        sums = [part for of_rank, _ in gathered for part in of_rank.values()]
        norm = strategy.gradient_norm()
        if not math.isfinite(norm + sum(part["loss"] for part in sums)):
            raise TrainingError(
                f"step {step.number}: the loss or the gradient is not finite, or overflows. Lower "
                "optimizer.lr or scale the inputs. Earlier checkpoints are untouched."
            )
        # `fsum` rounds once, so the order of the terms does not matter.
        names = sorted({name for part in sums for name in part})
        means = {name: math.fsum(part.get(name, 0) for part in sums) / count for name in names}
        self._parity.check(step.number, {m.slot: m.batch for m in mine}, count, means["loss"])

        rate = learning_rate(self._settings, step.number, self._steps)
        clip = self._settings.clip_norm
        strategy.update(rate, clip / norm if clip and norm > clip else 1.0)
        self._buffers.apply(step.number)
        record = {"step": step.number, "epoch": step.epoch, "loss": means.pop("loss")}
        record |= {"grad_norm": norm, "lr": rate, "rows": sum(map(len, step.micro_batches))}
        return Outcome(
            record | {"count": count} | means,
            own_rows=sum(len(micro.rows) for micro in mine),
            own_count=own_count,
            own_loss_sum=sum(part["loss"] for part in own_sums.values()),
            stop=any(stop for _, stop in gathered),
        )
