"""Adds up a step's gradients, with the same bits however its micro-batches are shared out."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from everyrank.core.buckets import Bucket, in_buckets
from everyrank.core.distributed import Counts, Group, Waiting, all_reduce_counts
from everyrank.core.fixed_point import FixedPointSum

# Below this, even the largest entry of a gradient would keep fewer than 14 bits.
_TINY = 2.0**-26


class GradientSum:
    """Call `collect` after each micro-batch's backward pass, and `finish` before the update.

    `micro_batches` is the most that a step has on all ranks together, and `group` holds the
    data-parallel ranks. `more` has the buckets of any parameters that are added up otherwise.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        group: Group,
        micro_batches: int,
        *,
        waiting: Waiting = nullcontext,
        more: Sequence[Bucket] = (),
    ) -> None:
        shares = in_buckets([parameter for parameter in parameters if parameter.requires_grad])
        self.buckets = [*(Bucket(share, micro_batches, group, waiting) for share in shares), *more]
        self._group, self._waiting = group, waiting
        self.tiny: bool | None = None
        """Whether this run's gradients need finer rounding than 2^-40. Save it with a checkpoint.

        The first step with a gradient decides. Deciding anew at each step would change the bits of
        runs whose gradients become tiny only as they converge, where rounding does no harm.
        """
        self.defer_overflow_check = False
        """As for `FixedPointSum.add`."""
        self._largest = 0.0
        self._if_tiny: dict[Bucket, FixedPointSum] = {}
        self._collected: set[Bucket] = set()

    @torch.no_grad()
    def collect_early(self, bucket: Bucket) -> None:
        """Move a bucket's gradients into its sum, as soon as a pass has finished with them."""
        if bucket in self._collected:
            return
        self._collected.add(bucket)
        for term in bucket.terms():
            defer_overflow_check = self.defer_overflow_check and self.tiny is False
            largest = bucket.sum.add(term, bool(self.tiny), defer_overflow_check)
            self._largest = max(self._largest, largest)
            if self.tiny is None and 0 < largest < _TINY:
                self._finer_sum(bucket).add(term, fine=True)

    def collect_the_rest(self) -> None:
        for bucket in self.buckets:
            self.collect_early(bucket)

    def collect(self) -> None:
        """Move each parameter's `grad` into the sum, and get ready for the next pass."""
        self.collect_the_rest()
        self._collected.clear()

    def _finer_sum(self, bucket: Bucket) -> FixedPointSum:
        if bucket not in self._if_tiny:
            self._if_tiny[bucket] = bucket.new_sum()
        return self._if_tiny[bucket]

    def send(self) -> None:
        for bucket in self.buckets:
            bucket.sum.send()

    def unchecked(self) -> list[tuple[Tensor, float]]:
        return [extreme for bucket in self.buckets for extreme in bucket.sum.unchecked()]

    def tally(self) -> list[bool]:
        flags = [self._largest >= _TINY, self._largest > 0]
        return flags + [flag for b in self.buckets for flag in (*b.used, *b.sum.tally())]

    def discard(self) -> None:
        for bucket in self.buckets:
            bucket.sum.discard()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._largest = 0.0
        self._if_tiny.clear()
        for bucket in self.buckets:
            bucket.used = [False] * len(bucket.used)

    @torch.no_grad()
    def finish(self, tally: Counts | None = None) -> None:
        """Leave the whole step's gradient in each parameter's `grad`. Every rank calls this."""
        self.send()
        if tally is None:
            (tally,) = all_reduce_counts([self.tally()], self._group, self._waiting)
        (ordinary, any_at_all), rest = np.split(tally, [2])
        turns_tiny = self.tiny is None and any_at_all and not ordinary
        if self.tiny is None and any_at_all:
            self.tiny = not ordinary
        for bucket in self.buckets:
            ends = np.cumsum([len(bucket.used), len(bucket.sum.tally())])
            used, levels, rest = np.split(rest, ends)
            totals = bucket.sum.take(torch.float32, levels)
            if turns_tiny:
                totals = self._finer_sum(bucket).take(torch.float32)
            bucket.deliver(totals, used.tolist())
        self._start_afresh()
