"""Adds up a step's gradients, with the same bits however its micro-batches are shared out."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from everyrank.core.buckets import Bucket, Term, holds_float64, in_buckets
from everyrank.core.distributed import CommTimer, Counts, Group, all_reduce_counts, group_size
from everyrank.core.fingerprints import bit_sum
from everyrank.core.fixed_point import FixedPointSum
from everyrank.core.scattered import ScatteredBucket

# Below this, even the largest entry of a gradient would keep fewer than 14 bits.
_TINY = 2.0**-26


def _are_equal(first: Term, second: Term) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs)


class GradientSum:
    """Call `collect` after each micro-batch's backward pass, and `finish` before the update.

    `micro_batches` is the most that a step has on all ranks together, and `group` holds the
    data-parallel ranks. `extra_buckets` are for parameters that are reduced another way.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        group: Group,
        micro_batches: int,
        *,
        waiting: CommTimer = nullcontext,
        extra_buckets: Sequence[Bucket] = (),
    ) -> None:
        shares = in_buckets([parameter for parameter in parameters if parameter.requires_grad])
        is_shared = group_size(group) > 1 and not extra_buckets
        # On a GPU, the owner's look at each term's magnitude would cost a wait for the device.
        on_cpu = all(share[0].is_cpu for share in shares)
        self.is_scattered = is_shared and on_cpu and micro_batches <= group_size(group)
        """Then every rank has to `collect` exactly once in a step."""

        if self.is_scattered:  # Nothing overlaps the backward pass, and a bucket costs two waits.
            floats = [p for share in shares for p in share if not holds_float64(p)]
            shares = [floats] * bool(floats) + [s for s in shares if holds_float64(s[0])]

        def bucket_of(share: list[nn.Parameter]) -> Bucket:
            if group and self.is_scattered and not holds_float64(share[0]):
                return ScatteredBucket(share, micro_batches, group, waiting)
            return Bucket(share, micro_batches, group, waiting)

        self.buckets = [*map(bucket_of, shares), *extra_buckets]
        self._group, self._waiting = group, waiting
        self.can_overlap = is_shared and len(shares) > 1 and not self.is_scattered
        self.checksums: list[int | Tensor] | None = None
        """While it is a list, it gets the `bit_sum` of all gradients that are collected."""
        self.is_dry_run = False
        """While it is set, they are then dropped."""
        self.tiny: bool | None = None
        """Whether gradients need finer rounding than 2^-40. Save it with a checkpoint.

        While it is None, the next step with a gradient decides.
        """
        self.defer_overflow_check = self.compiled = False
        """Both as for `FixedPointSum.add`."""
        self._largest = 0.0
        self._if_tiny: dict[Bucket, FixedPointSum] = {}
        self._collected: set[Bucket] = set()
        self._copies_sent: dict[Bucket, tuple[Term, float]] = {}
        self._changed: dict[Bucket, tuple[Term, Term]] = {}

    def _add(self, bucket: Bucket, term: Term) -> float:
        """Return the term's largest magnitude, as far as it decides on `tiny`."""
        if bucket.is_float64:
            bucket.add_float64(term)
            return 0.0
        defer = self.defer_overflow_check and self.tiny is False
        return bucket.sum.add(term, bool(self.tiny), defer, self.compiled)

    def _note_size(self, bucket: Bucket, term: Term, largest: float) -> None:
        self._largest = max(self._largest, largest)
        if self.tiny is None and 0 < largest < _TINY:
            self._finer_sum(bucket).add(term, fine=True)

    def _finer_sum(self, bucket: Bucket) -> FixedPointSum:
        if bucket not in self._if_tiny:
            self._if_tiny[bucket] = bucket.new_sum()
        return self._if_tiny[bucket]

    @torch.no_grad()
    def collect_bucket(self, bucket: Bucket) -> None:
        """Move a bucket's gradients into its sum, as soon as a backward pass is done with them."""
        if bucket in self._collected:
            return
        self._collected.add(bucket)
        if self.checksums is not None:
            found = bucket.gradients_of(bucket.holders)
            self.checksums += bit_sum(gradient for gradient in found if gradient is not None)
        if self.is_dry_run:
            for holder in bucket.holders:
                holder.grad = None
            return
        for term in bucket.pop_terms():
            sent, largest = self._copies_sent.pop(bucket, (None, 0.0))
            if sent is None:
                self._note_size(bucket, term, self._add(bucket, term))
            elif _are_equal(sent, term):
                self._note_size(bucket, term, largest)
            else:
                self._changed[bucket] = (sent, term)

    @torch.no_grad()
    def send_a_copy(self, bucket: Bucket) -> None:
        """Begin a bucket's all-reduce, but leave its `grad`s for the user to read or change."""
        copy = [g if g is None else g.clone() for g in bucket.gradients_of(bucket.parameters)]
        self._copies_sent[bucket] = (copy, self._add(bucket, copy))
        bucket.sum.send()

    @property
    def has_changed_since_sent(self) -> bool:
        return bool(self._changed)

    @torch.no_grad()
    def replace_changed(self) -> None:
        """Put the final gradients in place of the copies. Every rank has to call this."""
        for bucket in self.buckets:
            sent, final = self._changed.pop(bucket, (None, None))
            bucket.sum.undo_all_reduce(sent, bool(self.tiny))
            if final is not None:
                self._note_size(bucket, final, self._add(bucket, final))

    def collect_the_rest(self) -> None:
        for bucket in self.buckets:
            self.collect_bucket(bucket)

    def collect(self) -> None:
        """Move each parameter's `grad` into the sum, and get ready for the next micro-batch."""
        self.collect_the_rest()
        self._collected.clear()

    def send(self) -> None:
        for bucket in self.buckets:
            bucket.sum.send()

    def deferred_extremes(self) -> list[tuple[Tensor, float]]:
        return [extreme for bucket in self.buckets for extreme in bucket.sum.deferred_extremes()]

    def counts(self) -> list[bool]:
        flags = [self._largest >= _TINY, self._largest > 0]
        return flags + [flag for b in self.buckets for flag in (*b.used, *b.sum.counts())]

    def discard(self) -> None:
        for bucket in self.buckets:
            bucket.sum.discard()
        self._reset()

    def _reset(self) -> None:
        self._largest = 0.0
        self._if_tiny.clear()
        for bucket in self.buckets:
            bucket.used = [False] * len(bucket.used)

    @torch.no_grad()
    def finish(self, counts: Counts | None = None) -> None:
        """Leave the whole step's gradient in each parameter's `grad`. Every rank calls this."""
        self.send()
        if counts is None:
            (counts,) = all_reduce_counts([self.counts()], self._group, self._waiting)
        (ordinary, any_at_all), rest = np.split(counts, [2])
        turns_tiny = self.tiny is None and any_at_all and not ordinary
        if self.tiny is None and any_at_all:
            self.tiny = not ordinary
        for bucket in self.buckets:
            ends = np.cumsum([len(bucket.used), len(bucket.sum.counts())])
            used, levels, rest = np.split(rest, ends)
            totals = bucket.sum.take(torch.float64 if bucket.is_float64 else torch.float32, levels)
            if turns_tiny and not bucket.is_float64:
                totals = self._finer_sum(bucket).take(torch.float32)
            bucket.set_gradients(totals, used.tolist())
        self._reset()
