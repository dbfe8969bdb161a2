"""The step engine, on which the pipeline's step, `Steps` and `ExactTrainer` are all built.

A step goes like this on every rank:

1. `micro_batches` seeds each micro-batch and hands it to the caller, who runs its forward and
   backward pass. Its gradients then move into integer sums, and its changes to buffers are undone.
2. `reduce` all-reduces the sums, and leaves the whole step's gradient in each `grad`.
3. `finish` applies the buffers' changes, and seeds the generators for the caller's optimizer step.
"""

import copy
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from everyrank.core.balance import Balancer
from everyrank.core.buffers import BufferChanges
from everyrank.core.distributed import (
    CommTimer,
    Counts,
    Group,
    all_reduce,
    all_reduce_counts,
    group_size,
)
from everyrank.core.fingerprints import as_integers
from everyrank.core.gradients import GradientSum
from everyrank.core.ledger import Ledger, Spans
from everyrank.core.metrics import Mean, MetricSums
from everyrank.core.order import derive_seed
from everyrank.core.overlap import Overlap
from everyrank.core.prefetch import MicroBatch
from everyrank.core.sampler import StepRows, StepSampler
from everyrank.core.seeding import seed_everything
from everyrank.core.tensors import to_floats
from everyrank.core.trace import StepTrace


class Groups(NamedTuple):
    world: Group
    data_parallel: Group
    is_tp_rank_zero: bool = True
    waiting: CommTimer = nullcontext
    seconds_waited: Callable[[], float] = float


class Work(NamedTuple):
    """One rank's share of a step."""

    rows: float
    terms: float
    loss_sum: float
    seconds: float
    """Of reading and computing, without waits for other ranks."""
    peak_memory_mb: float


class Totals(NamedTuple):
    metrics: dict[str, Mean]
    inputs: int
    """The fingerprint of the step's batches."""
    stop: bool
    """Whether any rank has asked to stop."""
    buffer_counts: Counts
    work: list[Work]
    """Of each rank."""
    ledger_checksum: int


class StepEngine:
    """`keys` has each sample's key, in rising order. Call `use_gradients` before the first step."""

    def __init__(
        self,
        model: nn.Module,
        sampler: StepSampler,
        keys: NDArray[Any] | list[NDArray[Any]],
        groups: Groups,
        seed: int,
        caches: Collection[str],
        buffer_reductions: Mapping[str, str],
        workers: int,
    ) -> None:
        self._sampler, self._groups, self._seed = sampler, groups, seed
        world, data_parallel, is_tp_rank_zero, waiting, _ = groups
        self.most_micro_batches = most = -(-sampler.plan.global_batch // sampler.plan.micro_batch)
        self.buffers = BufferChanges(model, data_parallel, waiting, caches, buffer_reductions, most)
        self.metrics = MetricSums(most, world, waiting, is_tp_rank_zero)
        self.ledger = Ledger(keys, data_parallel, waiting)
        rank = data_parallel.rank() if data_parallel else 0
        self.balancer = Balancer(sampler.plan, rank, group_size(data_parallel), workers)
        self._began = 0.0
        self.trace: StepTrace | None = None
        """Set this to record a step in detail."""
        self._overlap: Overlap | None = None
        self._local: Sequence[MicroBatch] = ()

    def use_gradients(self, gradients: GradientSum, in_users_loop: bool = False) -> None:
        """A user's loop may read or change a `grad` after its backward pass."""
        self.close()
        self.gradients = gradients
        self._overlap = Overlap(gradients, in_users_loop) if gradients.can_overlap else None

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()

    def defer_overflow_check(self, defer: bool) -> None:
        """Spare each micro-batch a wait for the device, at the risk of running a step twice."""
        self.gradients.defer_overflow_check = self.buffers.defer_overflow_check = defer

    def total_count(self, local: Sequence[MicroBatch]) -> float:
        """Each count has its own cell, since a sum of fractional ones depends on its order."""
        cells = np.zeros(self.most_micro_batches)
        for micro in local:
            cells[micro.index] += micro.count
        all_reduce(torch.from_numpy(cells), self._groups.data_parallel, self._groups.waiting)
        count = math.fsum(cells)
        return int(count) if count.is_integer() else count

    def _clock(self) -> float:
        return time.perf_counter() - self._groups.seconds_waited()

    def micro_batches(
        self, step: StepRows, local: Sequence[MicroBatch], name: str = "loss", checked: bool = False
    ) -> Iterator[MicroBatch]:
        """`name` goes into the seeds. If `checked`, the first micro-batch gets its `checksum`."""
        self._local, self._began, gradients = local, self._clock(), self.gradients
        for micro in local:
            gradients.checksums = [] if checked and micro is local[0] else None
            with ExitStack() as stack:
                if self._overlap:
                    stack.enter_context(self._overlap.micro_batch(is_last=micro is local[-1]))
                if self.trace and micro.rows:
                    self.trace.add("batch", "batch", micro.batch, micro.index)
                    stack.enter_context(self.trace.module_outputs(micro.index))
                seed_everything(self._seed, step.number, micro.index, name)
                yield micro
            gradients.collect()
            self.buffers.collect(micro.rows / step.size)
            if gradients.checksums is not None:
                (micro.checksum,), gradients.checksums = as_integers([gradients.checksums]), None
        if gradients.is_scattered and not local:
            gradients.collect()

    def dry_run(
        self, step: StepRows, micro: MicroBatch, name: str, backward: Callable[[], object]
    ) -> int:
        """Return the `checksum` of a micro-batch's gradient, and leave no trace of it."""
        gradients, checksums = self.gradients, list[Any]()
        gradients.checksums, gradients.is_dry_run = checksums, True
        seed_everything(self._seed, step.number, micro.index, name)
        backward()
        gradients.collect()
        self.buffers.undo_changes()
        gradients.checksums, gradients.is_dry_run = None, False
        return as_integers([checksums])[0]

    def _own_work(self, peak_memory_mb: float) -> Counts:
        """Each rank fills its own row, so the all-reduce only gathers the floats' bits."""
        world, local = self._groups.world, self._local
        table = np.zeros((group_size(world), len(Work._fields)))
        table[world.rank() if world else 0] = (
            sum(micro.rows for micro in local),
            sum(micro.count for micro in local),
            self.metrics.local_total("loss"),
            sum(micro.seconds for micro in local) + self._clock() - self._began,
            peak_memory_mb,
        )
        return table.view(np.int64).ravel()

    def _exchange_counts(self, flags: list[int], work: Counts) -> list[Counts]:
        """Send any sum that is not under way yet, and all small numbers in one all-reduce."""
        gradients, buffer_sum = self.gradients, self.buffers.sum
        gradients.send()
        buffer_sum.send()
        local = (flags, gradients.counts(), buffer_sum.counts(), self.metrics.counts(), work)
        return all_reduce_counts(local, self._groups.world, self._groups.waiting)

    def _read_from_device(self) -> bool:
        """Fetch the metrics and the deferred checks in one wait. Return whether any failed."""
        extremes = self.buffers.sum.deferred_extremes() + self.gradients.deferred_extremes()
        floats = to_floats([*(extreme for extreme, _ in extremes), *self.metrics.pending_values()])
        self.metrics.set_values(floats[len(extremes) :])
        return not all(abs(n) < limit for n, (_, limit) in zip(floats, extremes, strict=False))

    def reduce(self, stop: bool = False, peak_memory_mb: float = 0) -> Totals | None:
        """Return None if a deferred check has failed. The micro-batches then have to run again."""
        gradients = self.gradients
        gradients.send()
        self.buffers.sum.send()
        counted = [m for m in self._local if m.rows and self._groups.is_tp_rank_zero]
        local_inputs = sum(derive_seed(micro.index, micro.crc) % 2**32 for micro in counted)
        flags = [stop, self._read_from_device(), gradients.has_changed_since_sent, local_inputs]
        flags.append(self.ledger.checksum([span for micro in counted for span in micro.spans]))
        counts = self._exchange_counts(flags, own_work := self._own_work(peak_memory_mb))
        any_stop, overflowed, changed, inputs, used = counts[0].tolist()
        if overflowed:
            gradients.discard()
            self.buffers.sum.discard()
            self.defer_overflow_check(False)
            return None
        if changed:
            self.close()  # A loop that has done this once would pay twice in every step.
            gradients.replace_changed()
            counts = self._exchange_counts(flags, own_work)
        gradients.finish(counts[1])
        table = counts[4].view(np.float64).reshape(-1, len(Work._fields))
        work, metrics = list(map(Work._make, table.tolist())), self.metrics.finish(counts[3])
        return Totals(metrics, inputs, bool(any_stop), counts[2], work, used)

    def finish(self, step: StepRows, totals: Totals, is_last_update: bool = True) -> None:
        """A step may have several updates, each from all its micro-batches. They count once."""
        if is_last_update:
            for micro in self._local:
                self.ledger.record(micro.spans)
            self.ledger.unchecked_sum += totals.ledger_checksum
            work = totals.work[:: len(totals.work) // group_size(self._groups.data_parallel)]
            self.balancer.observe(step.number, [w.seconds for w in work], [w.rows for w in work])
        self._local = ()
        self.buffers.apply(step.number, totals.buffer_counts)
        seed_everything(self._seed, step.number, "update")

    def _expected_spans(self, last: StepRows, first_row: int) -> Spans:
        checked = self.ledger.checked_rows
        return self._sampler.source.spans(last.epoch, first_row, last.rows_so_far, checked)

    def alone(self, last: StepRows, is_epoch_closed: bool) -> "StepEngine | None":
        """Return a copy whose ledger needs no other rank, or None if that cannot be had."""
        ledger = self.ledger.alone(() if is_epoch_closed else self._expected_spans(last, 0))
        if ledger is None:
            return None
        alone = copy.copy(self)
        alone.ledger = ledger
        return alone

    def ledger_state(self, last: StepRows) -> dict[str, torch.Tensor]:
        """For a checkpoint, after `close_epoch` if the step ends one. Every rank calls this."""
        if not last.ends_epoch:
            self.ledger.check(self._expected_spans(last, 0))
            self.ledger.checked_rows = last.rows_so_far
        return self.ledger.state()

    def close_epoch(self, last: StepRows, first_row: int = 0) -> dict[str, Any]:
        """Compare the samples that were used with those that were due. Every rank calls this."""
        self.buffers.refuse_undeclared()
        return self.ledger.close_epoch(self._expected_spans(last, first_row))
