"""All that a step's micro-batches leave behind, added up over the ranks in one exchange."""

from contextlib import nullcontext
from typing import NamedTuple

from everyrank.core.buffers import BufferChanges
from everyrank.core.distributed import Counts, Group, Waiting, all_reduce_counts
from everyrank.core.gradients import GradientSum
from everyrank.core.metrics import Mean, MetricSums
from everyrank.core.tensors import to_floats


class Totals(NamedTuple):
    metrics: dict[str, Mean]
    stop: bool
    """Whether any rank has asked to stop."""
    buffers: Counts
    """For `BufferChanges.apply`."""


class StepSum:
    """`everyone` holds all ranks, those that split layers with this one included."""

    def __init__(
        self,
        gradients: GradientSum,
        buffers: BufferChanges,
        metrics: MetricSums,
        world_group: Group,
        waiting: Waiting = nullcontext,
    ) -> None:
        self.gradients, self.buffers, self.metrics = gradients, buffers, metrics
        self._everyone, self._waiting = world_group, waiting

    def hope(self, defer_overflow_check: bool) -> None:
        """Spare a wait for the device in each pass, at the risk of having to run a step twice."""
        self.gradients.defer_overflow_check = self.buffers.defer_overflow_check = (
            defer_overflow_check
        )

    def collect(self, share: float) -> None:
        """Call this after each backward pass, with its share of the step's rows."""
        self.gradients.collect()
        self.buffers.collect(share)

    def finish(self, stop: bool = False) -> Totals | None:
        """Leave the whole step's gradient in the parameters. Every rank has to call this.

        Return None if the hope was in vain. It is then given up, and the passes have to run again.
        """
        gradients, buffers, metrics = self.gradients, self.buffers, self.metrics
        gradients.send()
        buffers.sum.send()
        extremes = buffers.sum.unchecked() + gradients.unchecked()
        numbers = to_floats([*(extreme for extreme, _ in extremes), *metrics.pending_values()])
        metrics.set_values(numbers[len(extremes) :])
        overflowed = not all(
            abs(n) < limit for n, (_, limit) in zip(numbers, extremes, strict=False)
        )
        own = ([stop, overflowed], gradients.tally(), buffers.sum.tally(), metrics.counts())
        flags, of_gradients, of_buffers, of_metrics = all_reduce_counts(
            own, self._everyone, self._waiting
        )
        if flags[1]:
            gradients.discard()
            buffers.sum.discard()
            self.hope(False)
            return None
        gradients.finish(of_gradients)
        return Totals(metrics.finish(of_metrics), bool(flags[0]), of_buffers)
