"""`everyrank.core` by itself: integer sums, the plan of a step and the ledger."""

import math
import random
import sys

import numpy as np
import pytest
import torch
from helpers import run
from torch import nn

from everyrank.core import GradientSum, Ledger, StepPlan, buckets, fixed_point, rows
from everyrank.core.fixed_point import FixedPointSum
from everyrank.core.overlap import Overlap
from everyrank.core.scattered import SumAtOnce
from everyrank.utils.errors import TrainingError


def fixed_point_sum(terms, **options):
    total = FixedPointSum([len(terms[0])], torch.device("cpu"), 40, len(terms))
    for term in terms:
        total.add([term], **options)
    return total.take(torch.float64)[0]


def test_ordinary_terms_are_rounded_to_multiples_of_2_to_the_minus_40():
    torch.manual_seed(0)
    terms = list(torch.randn(16, 1000) * 10 ** torch.empty(16, 1).uniform_(-14, 3))
    assert not torch.equal(sum(terms), sum(terms[::-1]))
    expected = sum((term.double() * 2**40).round().long() for term in terms).double() / 2**40
    assert torch.equal(fixed_point_sum(terms), expected)


@pytest.mark.parametrize("seed", range(12))
def test_a_sum_of_any_size_has_no_order_and_keeps_its_precision(seed):
    torch.manual_seed(seed)
    terms = list(torch.randn(9, 50) * 10 ** (torch.empty(9, 1).uniform_(-4, 4) + 5 * seed - 28))
    found = fixed_point_sum(terms, fine=True)
    assert torch.equal(found, fixed_point_sum(random.Random(seed).sample(terms, 9), fine=True))
    expected = sum(term.double() for term in terms)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11 * expected.abs().max())


@pytest.mark.parametrize("edge", [2.0**21, 2.0**21 - 0.25, -(2.0**37), 3e38])
def test_the_largest_terms_of_a_level_do_not_overflow(edge):
    term = torch.tensor([edge])
    assert fixed_point_sum([term, term]) == 2 * term.double()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_term_that_is_not_finite_spoils_the_sum(bad):
    assert fixed_point_sum([torch.ones(2), torch.tensor([1, bad])]).isnan().tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize("seed", range(6))
def test_a_sum_does_not_depend_on_how_its_tensors_are_cut(seed, monkeypatch):
    monkeypatch.setattr(fixed_point, "_CHUNK", 64)
    monkeypatch.setattr(fixed_point, "_BLOCK", 24)
    torch.manual_seed(seed)
    terms = torch.randn(5, 500) * 10 ** torch.empty(500).uniform_(-14, 2)
    terms[seed % 5, 77 * seed] = 10.0 ** (2 * seed)
    cuts = sorted(random.Random(seed).choices(range(500), k=9))
    total = FixedPointSum([len(p) for p in terms[0].tensor_split(cuts)], terms.device, 40, 5)
    for term in terms:
        total.add(term.tensor_split(cuts))
    assert torch.equal(torch.cat(total.take(torch.float64)), fixed_point_sum(terms))


def test_ties_round_to_even_and_a_deferred_check_tells_when_it_is_wrong():
    ties = torch.tensor([0.5, 1.5, -2.5]) * 2.0**-40
    assert (fixed_point_sum([ties]) * 2**40).tolist() == [0, 2, -2]
    for value, is_right in ((1023.0, True), (1024.0, False), (math.nan, False)):
        total = FixedPointSum([1], ties.device, 40, 1)
        total.add([torch.tensor([value])], defer_overflow_check=True)
        assert all(abs(extreme) < limit for extreme, limit in total.deferred_extremes()) == is_right


def test_a_weight_that_no_pass_used_gets_no_gradient():
    unused, used = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    total = GradientSum([unused, used], None, 1)
    used.grad = torch.zeros(1)
    total.collect()
    total.finish()
    assert [unused.grad, used.grad] == [None, 0]


def test_buckets_leave_during_the_last_pass_and_a_late_gradient_is_refused(monkeypatch):
    monkeypatch.setattr(buckets, "_SMALLEST", 1)
    first, last = (nn.Linear(2, 2, bias=False) for _ in range(2))
    total, inputs, sent = GradientSum([first.weight, last.weight], None, 2), torch.ones(2), []
    overlap = Overlap(total)
    first.weight.register_hook(lambda _: sent.append(total.buckets[0].sum._wait is not None))
    for is_last in (False, True):
        with overlap.micro_batch(is_last):
            last(first(inputs)).sum().backward()
        total.collect()
    total.finish()
    assert sent == [False, True]
    with (
        pytest.raises(TrainingError, match="second gradient in one backward"),
        overlap.micro_batch(True),
    ):
        for _ in range(2):
            last(inputs).sum().backward()


@pytest.mark.parametrize(
    ("steps", "last_gradient"),
    [
        ([[1e-15]], 1e-15),
        ([[0], [1e-15]], 1e-15),
        ([[1e-15], [1, 2]], 3),
        ([[1], [1e-15]], 0),
        ([[1e-15, 1], [1e-15]], 0),
    ],
)
def test_the_first_step_with_a_gradient_decides_whether_tiny_ones_count(steps, last_gradient):
    weight = nn.Parameter(torch.ones(1))
    total = GradientSum([weight], None, micro_batches=2)
    for gradients in steps:
        for gradient in gradients:
            weight.grad = torch.full((1,), float(gradient))
            total.collect()
        total.finish()
    assert weight.grad.item() == pytest.approx(last_gradient, rel=1e-6, abs=0)


@pytest.mark.parametrize("seed", range(8))
def test_an_epochs_steps_cover_each_row_once(seed):
    dice = random.Random(seed)
    plan = StepPlan(dice.randint(1, 200), dice.randint(1, 40), dice.randint(1, 12))
    steps = range(plan.steps_per_epoch + 1, 2 * plan.steps_per_epoch + 1)
    covered = [row for step in steps for micro in plan.micro_batches(step) for row in micro]
    assert covered == list(range(plan.rows_per_epoch))
    assert {plan.epoch_of(step) for step in steps} == {2}
    assert [step for step in steps if plan.ends_epoch(step)] == [steps[-1]]


@pytest.mark.parametrize("layout", [rows.WholeSamples, lambda *given: rows.Packed(*given, 7)])
def test_the_ledger_takes_a_partial_epochs_plan_a_few_rows_at_a_time(layout, monkeypatch):
    monkeypatch.setattr(rows, "_ROWS_AT_ONCE", 4)
    dice = np.random.RandomState(0)
    laid_out = layout(dice.permutation(30), dice.randint(1, 20, 30))
    assert len(list(rows.first_spans(laid_out, 18))) == 5
    for trained, missing in ((18, False), (17, True)):
        ledger = Ledger(np.arange(30), None)
        ledger.record([span for row in range(trained) for span in laid_out[row]])
        found = ledger.close_epoch(rows.first_spans(laid_out, 18))
        assert (bool(found["missing"]), found["misplaced"], found["repeated"]) == (
            missing,
            missing,
            0,
        )


def test_it_imports_nothing_of_the_pipeline():
    code = "from everyrank import Steps; import sys; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).stdout.split())
    assert not loaded & {"pydantic", "snakemake", "yaml", "safetensors", "zstandard", "pandas"}


@pytest.mark.parametrize("ranks", [2, 3, 16])
@pytest.mark.parametrize("largest", [2.0**-38, 2.0**-17, 1.0, 200.0, 2.0**14, 1e38, math.nan])
def test_a_sum_of_all_terms_at_once_has_the_bits_of_one_term_at_a_time(ranks, largest):
    dice, size = torch.Generator().manual_seed(ranks), 70_000
    terms = torch.randn(ranks, size, generator=dice).sign() * torch.rand(size, generator=dice) ** 9
    terms *= torch.rand(ranks, size, generator=dice) * (1 if math.isnan(largest) else largest)
    terms[:, :9] = torch.arange(-4, 5) * 2.0**-41  # Ties, and zeros of either sign.
    terms[-1, -1] = -largest
    sums = [kind([size], torch.device("cpu"), 40, ranks) for kind in (FixedPointSum, SumAtOnce)]
    for fine in (False, True, False):
        assert max(sums[0].add([term], fine) for term in terms) == sums[1].add(list(terms), fine)
        one_by_one, at_once = (own.take(torch.float32)[0].view(torch.int32) for own in sums)
        assert torch.equal(one_by_one, at_once)
