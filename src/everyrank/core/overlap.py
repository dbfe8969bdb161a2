"""Sends the buckets of a step's sum on their way while its last backward pass still runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from everyrank.core.gradients import GradientSum
from everyrank.utils.errors import TrainingError


class Overlap:
    """A gradient is taken to be complete when it arrives, once a pass has shown that to hold."""

    def __init__(self, gradients: GradientSum) -> None:
        self._gradients = gradients
        self._ids = [set(map(id, bucket.parameters)) for bucket in gradients.buckets]
        self._arrived: set[int] = set()
        self._each_arrives_once: bool | None = None
        self._sending, self._sent = False, 0
        for bucket in gradients.buckets:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(self._note)

    @contextmanager
    def backward(self, last: bool) -> Iterator[None]:
        self._arrived.clear()
        self._sending, self._sent = last and bool(self._each_arrives_once), 0
        yield
        if self._each_arrives_once is None:
            self._each_arrives_once = True

    def _note(self, parameter: Tensor) -> None:
        if id(parameter) in self._arrived:
            self._each_arrives_once = self._sending = False
            if any(id(parameter) in ids for ids in self._ids[: self._sent]):
                raise TrainingError(
                    "a weight got a second gradient in one pass, after its first had been sent. "
                    "Give torch's checkpoint use_reentrant=False; the run then carries on."
                )
        self._arrived.add(id(parameter))
        # In one order on all ranks, whichever gradients each of them has.
        while self._sending and self._sent < len(self._ids):
            if not self._ids[self._sent] <= self._arrived:
                break
            bucket = self._gradients.buckets[self._sent]
            self._gradients.collect_early(bucket)
            bucket.sum.send()
            self._sent += 1
