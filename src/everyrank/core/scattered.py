"""For steps of one micro-batch a rank, where sending the gradient takes most of the time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from everyrank.core.buckets import Bucket, Term, local_values
from everyrank.core.distributed import CommTimer, Counts
from everyrank.core.fixed_point import ALIGNMENT, FixedPointSum

_CHUNK = 1 << 16  # All passes over one stay in the processor's cache.


class SumAtOnce(FixedPointSum):
    """`add` gets every rank's term for one sum, and is called once in a step.

    Of ordinary sizes, float64 adds the same integers exactly, in less than half of the time.
    """

    _is_done = False

    @cached_property
    def _total(self) -> NDArray[np.float32]:
        return np.empty(self._sizes[0], np.float32)

    @np.errstate(over="ignore", invalid="ignore")
    def _add_as_floats(self, terms: list[NDArray[np.float32]]) -> float:
        scale, extremes = np.float32(self._scale(0)), []
        rounded, wide = np.empty(_CHUNK, np.float32), np.empty(_CHUNK)
        for start in range(0, len(self._total), _CHUNK):
            total = self._total[start : start + _CHUNK]
            integers, sums = rounded[: len(total)], wide[: len(total)]
            sums.fill(0)
            for values in (term[start : start + _CHUNK] for term in terms):
                extremes += [values.max(), -values.min()]
                sums += np.rint(np.multiply(values, scale, out=integers), out=integers)
            np.multiply(sums, 1 / scale, out=total, casting="same_kind")
        return float(np.max(extremes))

    def add(self, tensors: Term, fine: bool = False, *options: bool) -> float:
        terms = [tensor for tensor in tensors if tensor is not None]
        largest = math.inf if fine else self._add_as_floats([term.numpy() for term in terms])
        self._is_done = largest < min(self._quick_limit, 2.0**52 / self._scale(0) / len(terms))
        if self._is_done:
            return largest
        return max(FixedPointSum.add(self, [term], fine) for term in terms)

    def send(self) -> None:
        if not self._is_done:
            super().send()

    def discard(self) -> None:
        if not self._is_done:
            super().discard()
        self._is_done = False

    def take(self, dtype: torch.dtype, counts: Counts | None = None) -> list[Tensor]:
        was_done, self._is_done = self._is_done, False
        return [torch.from_numpy(self._total)] if was_done else super().take(dtype, counts)


class ScatteredBucket(Bucket):
    """Each rank gets all ranks' floats for its part, adds them, and sends the sum back.

    That moves 8 bytes an entry, as DDP does. An all-reduce of 64-bit integers moves 16.
    """

    sum_class = SumAtOnce

    def __init__(
        self,
        parameters: list[nn.Parameter],
        micro_batches: int,
        group: dist.ProcessGroup,
        waiting: CommTimer,
    ) -> None:
        self._group, self._waiting = group, waiting
        self._lengths = [local_values(parameter).numel() for parameter in parameters]
        *self._starts, total = accumulate((n + -n % ALIGNMENT for n in self._lengths), initial=0)
        self._shape = (group.size(), -(-total // (group.size() * ALIGNMENT)) * ALIGNMENT)
        self._own, self._received = torch.zeros(self._shape), torch.empty(self._shape)
        self._peers = [rank for rank in range(group.size()) if rank != group.rank()]
        super().__init__(parameters, micro_batches, None, waiting)

    def _sizes(self) -> list[int]:
        return [self._shape[1]]

    def _by_parameter(self, parts: Tensor) -> list[Tensor]:
        places = zip(self._starts, self._lengths, strict=True)
        return [parts.view(-1)[start : start + length] for start, length in places]

    def _exchange(self, for_peer: Callable[[int], Tensor], received: Tensor) -> None:
        """Unlike gloo's all-to-all and all-gather, this copies nothing within the rank."""
        group = self._group
        with self._waiting():
            pending = [dist.irecv(received[p], group=group, group_src=p) for p in self._peers]
            pending += [dist.isend(for_peer(p), group=group, group_dst=p) for p in self._peers]
            for work in filter(None, pending):
                work.wait()

    def pop_terms(self) -> Iterator[Term]:
        for room, gradient in zip(self._by_parameter(self._own), self.pop_gradients(), strict=True):
            if gradient is None:
                room.zero_()
            else:
                room.view(gradient.shape).copy_(gradient)
        self._exchange(self._own.__getitem__, self._received)
        yield [self._own[self._group.rank()], *(self._received[peer] for peer in self._peers)]

    def set_gradients(self, totals: list[Tensor], used: Sequence[int]) -> None:
        whole = torch.empty(self._shape)  # New, as an optimizer may keep the last step's.
        whole[self._group.rank()] = totals[0]
        self._exchange(lambda _: totals[0], whole)
        super().set_gradients(self._by_parameter(whole), used)
