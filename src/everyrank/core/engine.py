"""The step engine, on which the pipeline's step, `Steps` and `ExactTrainer` are all built.

A step goes like this on every rank:

1. `micro_batches` seeds each micro-batch and hands it to the caller, who runs its forward and
   backward pass. Its gradients then move into integer sums, and its changes to buffers are undone.
2. `reduce` all-reduces the sums, and leaves the whole step's gradient in each `grad`.
3. `finish` applies the buffers' changes, and seeds the generators for the caller's optimizer step.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from everyrank.core.buffers import BufferChanges
from everyrank.core.distributed import CommTimer, Counts, Group, all_reduce, all_reduce_counts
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


class Totals(NamedTuple):
    metrics: dict[str, Mean]
    inputs: int
    """The fingerprint of the step's batches."""
    stop: bool
    """Whether any rank has asked to stop."""
    buffer_counts: Counts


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
    ) -> None:
        self._sampler, self._groups, self._seed = sampler, groups, seed
        world, data_parallel, is_tp_rank_zero, waiting = groups
        self.most_micro_batches = most = -(-sampler.plan.global_batch // sampler.plan.micro_batch)
        self.buffers = BufferChanges(model, data_parallel, waiting, caches, buffer_reductions, most)
        self.metrics = MetricSums(most, world, waiting, is_tp_rank_zero)
        self.ledger = Ledger(keys, data_parallel, waiting)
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

    def micro_batches(self, step: StepRows, local: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        self._local = local
        for micro in local:
            with ExitStack() as stack:
                if self._overlap:
                    stack.enter_context(self._overlap.micro_batch(is_last=micro is local[-1]))
                if self.trace and micro.rows:
                    self.trace.add("batch", "batch", micro.batch, micro.index)
                    stack.enter_context(self.trace.module_outputs(micro.index))
                seed_everything(self._seed, step.number, micro.index, "loss")
                yield micro
            self.gradients.collect()
            self.buffers.collect(micro.rows / step.size)

    def _exchange_counts(self, flags: list[int]) -> list[Counts]:
        """Send any sum that is not under way yet, and all small numbers in one all-reduce."""
        gradients, buffer_sum = self.gradients, self.buffers.sum
        gradients.send()
        buffer_sum.send()
        local = (flags, gradients.counts(), buffer_sum.counts(), self.metrics.counts())
        return all_reduce_counts(local, self._groups.world, self._groups.waiting)

    def _read_from_device(self) -> bool:
        """Fetch the metrics and the deferred checks in one wait. Return whether any failed."""
        extremes = self.buffers.sum.deferred_extremes() + self.gradients.deferred_extremes()
        floats = to_floats([*(extreme for extreme, _ in extremes), *self.metrics.pending_values()])
        self.metrics.set_values(floats[len(extremes) :])
        return not all(abs(n) < limit for n, (_, limit) in zip(floats, extremes, strict=False))

    def reduce(self, stop: bool = False) -> Totals | None:
        """Return None if a deferred check has failed. The micro-batches then have to run again."""
        gradients = self.gradients
        gradients.send()
        self.buffers.sum.send()
        counted = (m for m in self._local if m.rows and self._groups.is_tp_rank_zero)
        local_inputs = sum(derive_seed(micro.index, micro.crc) % 2**32 for micro in counted)
        flags = [stop, self._read_from_device(), gradients.has_changed_since_sent, local_inputs]
        counts = self._exchange_counts(flags)
        any_stop, overflowed, changed, inputs = counts[0].tolist()
        if overflowed:
            gradients.discard()
            self.buffers.sum.discard()
            self.defer_overflow_check(False)
            return None
        if changed:
            self.close()  # A loop that has done this once would pay twice in every step.
            gradients.replace_changed()
            counts = self._exchange_counts(flags)
        gradients.finish(counts[1])
        return Totals(self.metrics.finish(counts[3]), inputs, bool(any_stop), counts[2])

    def finish(self, step: StepRows, totals: Totals) -> None:
        for micro in self._local:
            self.ledger.record(micro.spans)
        self._local = ()
        self.buffers.apply(step.number, totals.buffer_counts)
        seed_everything(self._seed, step.number, "update")

    def _expected_spans(self, last: StepRows, first_row: int) -> Spans:
        checked = self.ledger.checked_rows
        return self._sampler.source.spans(last.epoch, first_row, last.rows_so_far, checked)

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
