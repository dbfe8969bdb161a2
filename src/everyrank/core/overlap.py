"""Begins each bucket's all-reduce while a rank's last backward pass of a step still runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from everyrank.core.gradients import GradientSum
from everyrank.utils.errors import TrainingError


class Overlap:
    """A gradient is taken to be complete when it arrives, once a micro-batch has shown that.

    With `sends_copies`, that may turn out wrong, at the cost of a second all-reduce.
    """

    def __init__(self, gradients: GradientSum, sends_copies: bool = False) -> None:
        self._gradients, self._sends_copies = gradients, sends_copies
        buckets = [bucket for bucket in gradients.buckets if not bucket.is_float64]
        self._ids = [set(map(id, bucket.parameters)) for bucket in buckets]
        self._arrived: set[int] | None = None
        self._each_arrives_once: bool | None = None
        self._sending, self._sent = False, 0
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
            for bucket in buckets
            for parameter in bucket.parameters
        ]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        self._arrived = set()
        self._sending, self._sent = is_last and bool(self._each_arrives_once), 0
        yield
        self._arrived = None
        if self._each_arrives_once is None:
            self._each_arrives_once = True

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._arrived is None:
            return
        if id(parameter) in self._arrived:
            self._each_arrives_once = self._sending = False
            was_sent = any(id(parameter) in ids for ids in self._ids[: self._sent])
            if was_sent and not self._sends_copies:
                raise TrainingError(
                    "a weight got a second gradient in one backward pass, after its first had "
                    "been sent. Give torch's checkpoint use_reentrant=False; the run then resumes."
                )
        self._arrived.add(id(parameter))
        # In one order on all ranks, whichever gradients each of them has.
        while self._sending and self._sent < len(self._ids):
            if not self._ids[self._sent] <= self._arrived:
                break
            bucket = self._gradients.buckets[self._sent]
            if self._sends_copies:
                self._gradients.send_a_copy(bucket)
            else:
                self._gradients.collect_bucket(bucket)
                bucket.sum.send()
            self._sent += 1
