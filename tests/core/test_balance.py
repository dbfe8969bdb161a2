"""Shares by speed: every micro-batch runs once, and the step is as short as it can be."""

import itertools
import random

import pytest

from everyrank.core.balance import Balancer, counts_by_speed
from everyrank.core.sampler import StepPlan


@pytest.mark.parametrize("seed", range(20))
def test_no_other_counts_end_sooner(seed):
    dice = random.Random(seed)
    costs = tuple(dice.uniform(1, 4) for _ in range(dice.randint(2, 4)))
    total = dice.randint(len(costs), 12)

    def seconds(counts):
        return max(count * cost for count, cost in zip(counts, costs, strict=True))

    every = (c for c in itertools.product(range(1, total), repeat=len(costs)) if sum(c) == total)
    assert seconds(counts_by_speed(total, costs)) == min(map(seconds, every))


@pytest.mark.parametrize("seed", range(20))
def test_each_micro_batch_runs_once_however_far_a_rank_reads_ahead(seed):
    dice = random.Random(seed)
    ranks, workers = dice.randint(2, 4), dice.randint(0, 3)
    plan = StepPlan(dice.randint(30, 90), dice.randint(10, 30), 2)
    balancers = [Balancer(plan, rank, ranks, workers) for rank in range(ranks)]
    ahead = max(2, -(-len(balancers[0].indices(1)) // workers)) * workers if workers else 0
    asked = [{} for _ in balancers]
    for step in range(1, 120):
        for balancer, own in zip(balancers, asked, strict=True):
            later, waiting = step, -len(own.setdefault(step, balancer.indices(step)))
            while workers and waiting <= ahead and later < 200:
                waiting += len(own.setdefault(later, balancer.indices(later)))
                later += 1
            assert own[step] == balancer.indices(step)
        shares = [own[step] for own in asked]
        assert sorted(itertools.chain(*shares)) == list(range(len(plan.micro_batches(step))))
        seconds = [len(share) * dice.choice([0.1, 0.1, 0.5]) for share in shares]
        for balancer in balancers:
            balancer.observe(step, seconds, [2 * len(share) for share in shares])


def test_noise_changes_nothing_and_a_recovered_rank_gets_its_share_back():
    balancer, shares = Balancer(StepPlan(1200, 12, 1), 1, 2, workers=0), []
    for step, cost in enumerate([1.05] * 10 + [3] * 10 + [1] * 10, 1):
        shares.append(own := len(balancer.indices(step)))
        balancer.observe(step, [12 - own, own * cost], [12 - own, own])
    assert (set(shares[:11]), shares[19], shares[-1]) == ({6}, 3, 6)
