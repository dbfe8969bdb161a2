"""For steps of one micro-batch a rank, where sending the gradient takes most of the time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn

from everyrank.core.buckets import Bucket, Term, local_values
from everyrank.core.distributed import CommTimer
from everyrank.core.fixed_point import ALIGNMENT


class ScatteredBucket(Bucket):
    """Each rank gets all ranks' floats for its part, adds them, and sends the sum back.

    That moves 8 bytes an entry, as DDP does. An all-reduce of 64-bit integers moves 16.
    """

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
        yield [self._own[self._group.rank()]]
        yield from ([self._received[peer]] for peer in self._peers)

    def set_gradients(self, totals: list[Tensor], used: Sequence[int]) -> None:
        whole = torch.empty(self._shape)  # New, as an optimizer may keep the last step's.
        whole[self._group.rank()] = totals[0]
        self._exchange(lambda _: totals[0], whole)
        super().set_gradients(self._by_parameter(whole), used)
