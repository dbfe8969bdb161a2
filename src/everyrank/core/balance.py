"""Gives faster ranks more of a step's micro-batches. Sums are order-free, so no bit changes."""

import heapq
from collections import deque
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from everyrank.core.sampler import StepPlan

_STEPS_MEASURED, _FEWEST_MEASURED = 7, 3
# Less than this is noise.
_LEAST_GAIN, _LEAST_GAIN_S = 0.1, 0.005

Costs = tuple[float, ...]
"""Each rank's seconds for a full micro-batch."""


@lru_cache(maxsize=16)
def counts_by_speed(micro_batches: int, costs: Costs) -> list[int]:
    """Return how many each rank runs, so that the last one is done as early as can be.

    Each gets at least one, or a slow rank would never show that it has recovered.
    """
    counts, next_ends = [1] * len(costs), [(2 * cost, rank) for rank, cost in enumerate(costs)]
    heapq.heapify(next_ends)
    for _ in range(micro_batches - len(costs)):
        end, rank = heapq.heappop(next_ends)
        counts[rank] += 1
        heapq.heappush(next_ends, (end + costs[rank], rank))
    return counts


class Balancer:
    """All ranks `observe` the same times, and so come to the same shares without a word."""

    def __init__(self, plan: StepPlan, rank: int, ranks: int, workers: int) -> None:
        self._plan, self._rank, self._ranks = plan, rank, ranks
        self._in_a_step = len(plan.micro_batches(1))
        self.is_enabled = self._in_a_step > ranks > 1
        # A DataLoader asks for this many micro-batches ahead, and every other step may have none.
        ahead = max(2 * workers, self._in_a_step + workers)
        self._delay = 2 * ahead + 3 if workers else 1
        self._measured: deque[np.ndarray] = deque(maxlen=_STEPS_MEASURED)
        self._costs_from: deque[tuple[int, Costs | None]] = deque([(0, None)], self._delay + 1)

    def indices(self, step: int) -> range:
        """Return the indices in a step of the micro-batches that this rank runs."""
        count = len(self._plan.micro_batches(step))
        costs = next(costs for first, costs in reversed(self._costs_from) if first <= step)
        if costs is None or count <= self._ranks:
            return range(self._rank, count, self._ranks)
        counts = counts_by_speed(count, costs)
        return range(sum(counts[: self._rank]), sum(counts[: self._rank + 1]))

    def observe(self, step: int, seconds: Sequence[float], rows: Sequence[float]) -> None:
        """Take each rank's work in a step. Call it once for each step."""
        if not (self.is_enabled and all(rows)):
            return
        self._measured.append(np.divide(seconds, rows) * self._plan.micro_batch)
        if len(self._measured) < _FEWEST_MEASURED:
            return
        costs, count = np.median(self._measured, axis=0), self._in_a_step
        even = max(costs * [len(range(rank, count, self._ranks)) for rank in range(self._ranks)])
        gain = even - max(costs * counts_by_speed(count, by_rank := tuple(costs.tolist())))
        is_worth_it = gain > max(_LEAST_GAIN * even, _LEAST_GAIN_S)
        self._costs_from.append((step + self._delay, by_rank if is_worth_it else None))
