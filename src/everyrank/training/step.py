"""One step: prepare each micro-batch alone, add up the counts, then compute the losses."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from everyrank.errors import TrainingError
from everyrank.exact.buffers import BufferChanges
from everyrank.exact.ledger import Ledger
from everyrank.exact.seeding import seed_everything
from everyrank.parallel.strategy import Strategy
from everyrank.shards.codec import KEY
from everyrank.storage import Record
from everyrank.tasks.base import Row
from everyrank.training.batches import Step, Timetable, prepare, to_device
from everyrank.training.means import Sums, as_sums, means_of
from everyrank.training.step_checks import StepChecks


@dataclass
class MicroBatch:
    slot: int
    """Its place in the step."""
    rows: list[Row]
    """Empty for a filler, whose pass has no weight and leaves no trace."""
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
        self,
        strategy: Strategy,
        timetable: Timetable,
        ledger: Ledger,
        checks: StepChecks,
        caches: set[str],
    ) -> None:
        self._strategy, self._timetable = strategy, timetable
        self._ledger, self._checks = ledger, checks
        self._ranks, self._settings = strategy.ranks, strategy.settings
        self.buffers = BufferChanges(
            strategy.model, self._ranks.data_group, self._ranks.waiting, caches
        )

    def _prepare(self, step: Step) -> list[MicroBatch]:
        """Return this rank's micro-batches, and a filler where ranks have to keep in step."""
        ranks, objective, total = self._ranks, self._strategy.objective, len(step.micro_batches)
        own_slots = range(ranks.data_rank, total, ranks.data_size)
        needs_filler = self._strategy.in_lockstep and len(own_slots) * ranks.data_size < total
        slots = list(own_slots)
        if needs_filler and not slots:
            slots = [0]  # A rank without work borrows the first micro-batch, at zero weight.
        prepared = []
        with self._strategy.inferring() if objective.task.generates else nullcontext() as whole:
            for slot in slots:
                ranks.watchdog.beat()
                rows, batch = prepare(objective.task, self._timetable.split, step, slot)
                if whole is not None:
                    batch = whole.roll_out(to_device(batch, ranks.device), step.number)
                prepared.append(MicroBatch(slot, rows, batch, objective.count(batch, len(rows))))
        passes = prepared[: len(own_slots)]
        if needs_filler:
            passes.append(replace(prepared[0], rows=[], count=0))
        return passes

    def _passes(self, step: Step, passes: list[MicroBatch], count: int) -> dict[int, Sums]:
        """Run this rank's micro-batches, and return the sums of each."""
        step_rows, losses = sum(map(len, step.micro_batches)), {}
        for micro in passes:
            self._ranks.watchdog.beat()
            batch = to_device(micro.batch, self._ranks.device)
            seed_everything(self._settings.seed, step.number, micro.slot, "loss")
            weight = 1 / count if micro.rows else 0.0
            loss = self._strategy.backward(batch, weight, last=micro is passes[-1])
            self.buffers.collect(len(micro.rows) / step_rows)
            if micro.rows:
                used = [(int(s[KEY]), start, stop) for row in micro.rows for s, start, stop in row]
                self._ledger.record(used)
                losses[micro.slot] = ({"loss": loss.total, **loss.metrics}, micro.count)
        self._strategy.finish_gradients()
        return {slot: as_sums(*pair) for slot, pair in losses.items()}

    def run(self, step: Step, wants_stop: Callable[[], bool]) -> Outcome:
        ranks, strategy = self._ranks, self._strategy
        passes = self._prepare(step)
        mine = [micro for micro in passes if micro.rows]
        own_count = sum(micro.count for micro in mine)
        count = max(1, int(ranks.add_up(torch.tensor(own_count))))

        own_sums = self._passes(step, passes, count)
        gathered = ranks.gather((own_sums if ranks.tensor_rank == 0 else {}, wants_stop()))
        sums = [part for of_rank, _ in gathered for part in of_rank.values()]
        norm = strategy.gradient_norm()
        if not math.isfinite(norm + sum(part["loss"].total for part in sums)):
            raise TrainingError(
                f"step {step.number}: the loss or the gradient is not finite. Lower "
                "optimizer.lr or scale the inputs. Earlier checkpoints are untouched."
            )
        means = dict(sorted(means_of(sums).items()))
        self._checks.make(step, {m.slot: m.batch for m in mine}, count, means["loss"], norm)

        peak, task = self._settings.optimizer.lr, strategy.objective.task
        rate = task.learning_rate(peak, step.number, self._timetable.steps)
        clip = self._settings.clip_norm
        strategy.update(rate, clip / norm if clip and norm > clip else 1.0)
        self.buffers.apply(step.number)
        record = {"step": step.number, "epoch": step.epoch, "loss": means.pop("loss")}
        record |= {"grad_norm": norm, "lr": rate, "rows": sum(map(len, step.micro_batches))}
        return Outcome(
            record | {"count": count} | means,
            own_rows=sum(len(micro.rows) for micro in mine),
            own_count=own_count,
            own_loss_sum=sum(float(part["loss"].total) for part in own_sums.values()),
            stop=any(stop for _, stop in gathered),
        )
