"""`everyrank.exact` by itself: integer sums, the plan of a step and the ledger."""

import math
import random
import sys

import numpy as np
import pytest
import torch
from helpers import run
from torch import nn

from everyrank.exact import GradientSum, Ledger, StepPlan
from everyrank.exact.fixed_point import FixedPointSum
from everyrank.shards import rows


def fixed_point_sum(terms, **options):
    total = FixedPointSum([terms[0]], 40, len(terms))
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
    assert fixed_point_sum([torch.ones(2), torch.tensor([1, bad])]).isnan().all()


def test_a_weight_that_no_pass_used_gets_no_gradient():
    total = FixedPointSum([torch.ones(1)] * 2, 40, 1)
    total.add([None, torch.zeros(1)])
    assert total.take(torch.float32) == [None, 0]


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
    code = "import sys; from everyrank.exact import *; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).stdout.split())
    assert not loaded & {"pydantic", "snakemake", "yaml", "safetensors", "zstandard", "pandas"}
