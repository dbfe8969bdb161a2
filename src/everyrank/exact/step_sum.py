"""All that a step's micro-batches leave behind, added up over the ranks in one exchange."""

from contextlib import nullcontext
from typing import NamedTuple

from everyrank.exact.buffers import BufferChanges
from everyrank.exact.gradients import GradientSum
from everyrank.exact.metrics import MetricSums, Sums
from everyrank.exact.peers import Group, Tally, Waiting, add_up_tallies
from everyrank.exact.tensors import as_numbers


class Totals(NamedTuple):
    metrics: Sums
    stop: bool
    """Whether any rank has asked to stop."""
    buffers: Tally
    """For `BufferChanges.apply`."""


class StepSum:
    """`everyone` holds all ranks, those that split layers with this one included."""

    def __init__(
        self,
        gradients: GradientSum,
        buffers: BufferChanges,
        metrics: MetricSums,
        everyone: Group,
        waiting: Waiting = nullcontext,
    ) -> None:
        self.gradients, self.buffers, self.metrics = gradients, buffers, metrics
        self._everyone, self._waiting = everyone, waiting

    def hope(self, hopeful: bool) -> None:
        """Spare a wait for the device in each pass, at the risk of having to run a step twice."""
        self.gradients.hopeful = self.buffers.hopeful = hopeful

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
        numbers = as_numbers([*(extreme for extreme, _ in extremes), *metrics.unread()])
        metrics.read(numbers[len(extremes) :])
        in_vain = not all(abs(n) < limit for n, (_, limit) in zip(numbers, extremes, strict=False))
        own = ([stop, in_vain], gradients.tally(), buffers.sum.tally(), metrics.tally())
        flags, of_gradients, of_buffers, of_metrics = add_up_tallies(
            own, self._everyone, self._waiting
        )
        if flags[1]:
            gradients.discard()
            buffers.sum.discard()
            self.hope(False)
            return None
        gradients.finish(of_gradients)
        return Totals(metrics.take(of_metrics), bool(flags[0]), of_buffers)
