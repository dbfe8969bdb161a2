"""The order in which a mixture draws from its sources."""

import random
from fractions import Fraction

import pytest

from everyrank.core.shares import Interleaving, ShareSchedule, as_fraction


def random_shares(seed):
    draw = random.Random(seed)
    shares = [draw.choice([0, 1, draw.random(), draw.random() / 100]) for _ in range(seed % 9)]
    return [as_fraction(share) for share in (*shares, 0.3)]


@pytest.mark.parametrize("seed", range(27))
def test_after_any_number_of_rows_each_source_is_less_than_one_row_off(seed):
    shares = random_shares(seed)
    parts, order = [share / sum(shares) for share in shares], Interleaving(shares)
    taken = [0] * len(shares)
    for row in range(600):
        source, before = order[row]
        assert before == taken[source]
        taken[source] += 1
        assert all(abs(n - part * (row + 1)) < 1 for n, part in zip(taken, parts, strict=True))
        assert order.counts(row + 1) == taken


def test_a_row_is_found_without_asking_for_those_before():
    shares = random_shares(5)
    walked = [order[row] for order in [Interleaving(shares)] for row in range(900)]
    assert [Interleaving(shares)[row] for row in (899, 256, 0)] == [
        walked[r] for r in (899, 256, 0)
    ]
    far = Interleaving([as_fraction(0.7), as_fraction(0.3)])
    assert far.counts(10**12) == [7 * 10**11, 3 * 10**11]


def test_after_a_change_of_shares_each_source_goes_on_where_it_was():
    schedule = ShareSchedule({0: [Fraction(3), Fraction(1)], 10: [Fraction(0), Fraction(1)]})
    assert schedule[13] == (1, 5)
    drawn = [schedule[row] for row in range(20)]
    assert sorted(drawn) == [(0, n) for n in range(8)] + [(1, n) for n in range(12)]
    assert schedule.counts(20) == [8, 12]
