"""`Steps` in a user's own loop."""

import copy
import json
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import ROOT, torchrun
from own_loops import SCRIPTS, SIZES, Noisy, counting_buffers, new_model
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, TensorDataset, default_collate

from everyrank import EveryrankError, Steps


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    """The launch also has to end with status 0, although gloo is still freeing a tensor."""
    folder = tmp_path_factory.mktemp("own_loops")
    torchrun(3, ROOT / "tests/support/own_loops.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


def test_three_ranks_workers_and_a_restart_give_the_bits_of_one_process(on_three_ranks):
    alone = SCRIPTS["plain"]()
    for outcomes in on_three_ranks:
        for name in ("plain", "workers", "resumed"):
            assert (outcomes[name]["weights"], outcomes[name]["log"]) == (
                alone["weights"],
                alone["log"],
            )
        assert outcomes["other_seed"]["weights"] != alone["weights"]


def test_rows_counts_and_the_ledger_cover_all_ranks(on_three_ranks):
    plain, resumed = (on_three_ranks[2][name] for name in ("plain", "resumed"))
    assert [step["rows"] for step in plain["log"]] == [16, 16, 6] * 2
    assert all(step["count"] == step["labels"] for step in plain["log"])
    assert sum(step["count"] for step in plain["log"]) == 2 * sum(n % 3 for n in range(38))
    assert [(e["expected"], e["used"], e["missing"]) for e in plain["ledger"]] == [(38, 38, 0)] * 2
    assert [epoch["used"] for epoch in resumed["ledger"]] == [6, 38]


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        ("seed_by_rank", "the ranks differ in their seed"),
        ("update_by_rank", "epoch 1: the ranks' weights have drifted apart"),
        ("ddp", "wrapped in DDP"),
        ("module_of_ddp", "runs inside DDP"),
    ],
)
def test_misuse_across_ranks_stops_every_rank(on_three_ranks, misuse, cause):
    assert all(cause in outcomes[misuse] for outcomes in on_three_ranks)


def test_the_gradient_is_that_of_the_whole_batch_also_after_unfreezing():
    torch.manual_seed(0)
    model, rows = nn.Linear(3, 2), torch.randn(10, 3)
    model.bias.requires_grad_(False)
    for step in Steps(model, rows, global_batch=10, micro_batch=3, steps=2):
        reference = copy.deepcopy(model)
        reference.zero_grad()
        reference(rows).square().sum().backward()
        for batch in step:
            model(batch).square().sum().backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        assert (model.bias.grad is None) == (step.number == 1)
        model.bias.requires_grad_(True)
        model.zero_grad()


def leave_early(step, model, optimizer):
    next(iter(step))


def update_inside(step, model, optimizer):
    for features, _ in step:
        model(features).sum().backward()
        optimizer.step()


def update_through_data(step, model, optimizer):
    for _ in step:
        model[0].bias.data.mul_(0.9)


def never_update(step, model, optimizer):
    for features, _ in step:
        model(features).sum().backward()


def update_another_weight(step, model, optimizer):
    scale = nn.Parameter(torch.ones(1))
    for features, _ in step:
        (scale * model(features)).sum().backward()
    torch.optim.SGD([scale]).step()


def leave_frozen(step, model, optimizer):
    for _ in step:
        model[0].requires_grad_(False)


def update_by_hand(step, model, optimizer):
    for _ in step:
        nn.init.zeros_(model[0].bias)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (leave_early, "left early or not entered"),
        (lambda *_: None, "left early or not entered"),
        (update_inside, "a weight changes between two micro-batches"),
        (update_by_hand, "a weight changes between two micro-batches"),
        (update_through_data, "a weight changes between two micro-batches"),
        (never_update, "neither used nor zeroed"),
        (update_another_weight, "a weight of shape .1. outside the model"),
        (leave_frozen, "frozen or unfrozen within the inner loop"),
        (lambda step, *_: [*step, *step], "only once"),
        (lambda step, *_: step.sums, "read it after the inner loop"),
        (lambda step, *_: step.add(loss=1), "call it inside the inner loop"),
    ],
)
def test_a_misused_step_is_refused(body, cause):
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with pytest.raises(EveryrankError, match=cause):
        for step in Steps(model, Noisy(), **SIZES):
            body(step, model, optimizer)


def test_the_ledger_catches_a_sample_that_takes_anothers_place(monkeypatch):
    monkeypatch.setattr("everyrank.core.sampler.permutation", lambda n, *_: np.arange(n).clip(1))
    with pytest.raises(EveryrankError, match="1 samples were missed and 1 repeated"):
        for step in Steps(new_model(), Noisy(), **SIZES):
            list(step)


def test_a_second_loop_over_the_same_steps_is_refused():
    steps = Steps(new_model(), Noisy(), **SIZES)
    with pytest.raises(EveryrankError, match="iterate over it once"):
        for _ in range(2):
            for step in steps:
                list(step)


def test_a_fused_optimizer_updates_channels_last_weights_as_in_a_plain_loop():
    torch.manual_seed(0)
    model, images = (
        nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
        torch.randn(2, 3, 5, 5),
    )
    plain = copy.deepcopy(model)
    plain(images).square().sum().backward()
    torch.optim.Adam(plain.parameters(), fused=True).step()
    for step in Steps(model, images, global_batch=2, micro_batch=1, steps=1):
        for batch in step:
            model(batch).square().sum().backward()
        torch.optim.Adam(model.parameters(), fused=True).step()
    torch.testing.assert_close(model.weight, plain.weight)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"dataset": DataLoader(Noisy())}, "For a DataLoader, pass its dataset"),
        ({"dataset": TensorDataset(torch.zeros(0))}, "the dataset's length has to be"),
        ({"steps": 3}, "either epochs or steps"),
        ({"micro_batch": 0}, "micro_batch has to be a whole number"),
        ({"start": 7}, "the run has 6 steps"),
        ({"model": nn.LazyLinear(2)}, "lazy weights"),
        ({"model": nn.ReLU()}, "no weight that requires a gradient"),
    ],
)
def test_unfit_arguments_are_refused(given, cause):
    with pytest.raises(EveryrankError, match=cause):
        Steps(**{"model": new_model(), "dataset": Noisy()} | SIZES | given)


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("name", sorted(set(SCRIPTS) - {"plain", "workers", "resumed"}))
def test_three_ranks_agree_with_one(on_three_ranks, name):
    alone = json.loads(json.dumps(SCRIPTS[name]()))
    assert [outcomes[name] for outcomes in on_three_ranks] == [alone] * 3


def test_buckets_leave_early_and_a_late_change_is_taken_back(on_three_ranks):
    assert on_three_ranks[0]["counted"] == {"sent_early": True, "taken_back": 2}


def test_a_gradient_from_before_the_inner_loop_counts_once():
    model, rows = nn.Linear(3, 1), torch.randn(6, 3)
    for step in Steps(model, rows, global_batch=6, micro_batch=2, steps=3):
        plain = copy.deepcopy(model)
        plain.zero_grad()
        (plain(rows).sum() + plain.weight.abs().sum()).backward()
        model.zero_grad(set_to_none=step.number == 2)
        model.weight.abs().sum().backward()
        for batch in step:
            model(batch).sum().backward()
        torch.testing.assert_close(gradient_of(model), gradient_of(plain))


def test_float64_gradients_keep_their_precision():
    torch.manual_seed(0)
    model, rows = nn.Linear(3, 2).double(), torch.randn(12, 3).double() * 1e-9
    plain = copy.deepcopy(model)
    plain(rows).square().sum().backward()
    for step in Steps(model, rows, global_batch=12, micro_batch=5, steps=1):
        for batch in step:
            model(batch).square().sum().backward()
    torch.testing.assert_close(gradient_of(model), gradient_of(plain), rtol=1e-13, atol=0)


def test_buffers_are_reduced_as_declared_and_others_must_not_change():
    found = SCRIPTS["buffers"]()
    assert found == {"seen": 16, "largest": 15.0, "smallest": 0.0, "constant": 2**53 + 1}
    with pytest.raises(EveryrankError, match=r"the buffers seen.* change in the forward pass"):
        counting_buffers({})
    with pytest.raises(EveryrankError, match="cannot apply 'sum' to 'sen'"):
        counting_buffers({"sen": "sum"})


class WithOwnGenerator(Noisy):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return torch.full((5,), self.generator.random()), 0


def test_batches_that_do_not_repeat_are_refused_before_the_first_step():
    dice = np.random.default_rng(0)
    for culprit, dataset, collate in (
        ("the dataset", WithOwnGenerator(), default_collate),
        ("collate", Noisy(), lambda samples: default_collate(samples)[0] * dice.random()),
    ):
        with pytest.raises(EveryrankError, match=f"{culprit} gave other values"):
            next(iter(Steps(new_model(), dataset, collate=collate, **SIZES)))
        next(iter(Steps(new_model(), dataset, collate=collate, check_repeatable=False, **SIZES)))


@pytest.mark.parametrize("teacher", [nn.BatchNorm1d(5), spectral_norm(nn.Linear(5, 5))])
def test_a_teacher_with_state_is_refused_unless_it_is_in_eval_mode(teacher):
    def train():
        for step in Steps(new_model(), Noisy(), **SIZES):
            for features, _ in step:
                teacher(features)

    teacher.apply(lambda module: getattr(module, "_u", torch.ones(1)).normal_())
    with pytest.raises(EveryrankError, match="outside the model changes its buffers"):
        train()
    teacher.eval()
    train()


@pytest.mark.parametrize(
    ("collate", "used"),
    [
        (lambda rows: torch.stack(rows[::2]), 8),
        (lambda rows: torch.stack([row for row in rows if row[0] % 4]), 12),
        (lambda rows: torch.cat(rows)[None], 16),
        (lambda rows: torch.stack(rows).T, 16),
        # These raise when the probe gives them fewer rows.
        (lambda rows: torch.cat(rows).view(1, 20), 16),
        (lambda rows: torch.stack(rows).view(2, 2, 5)[:, 0], 8),
    ],
)
def test_the_ledger_counts_what_collate_keeps(collate, used):
    rows = torch.arange(16.0)[:, None].repeat(1, 5)
    sizes = {"global_batch": 16, "micro_batch": 4, "epochs": 1, "shuffle": False}
    steps = Steps(new_model(), rows, collate=collate, **sizes)
    for step in steps:
        list(step)
        assert step.rows == step.count == used
    assert (steps.ledger[0]["used"], steps.ledger[0]["missing"]) == (used, 16 - used)


def test_a_fractional_count_is_kept():
    (step,) = islice(Steps(new_model(), Noisy(), count=lambda batch: 1.9, **SIZES), 1)
    assert step.count == 4 * 1.9


def test_a_huge_running_variance_does_not_overflow():
    model = nn.BatchNorm1d(1)
    rows, plain = torch.tensor([[-1.3e5], [1.3e5]]).repeat(4, 1), copy.deepcopy(model)
    plain(rows[:2])
    for step in Steps(model, rows, global_batch=8, micro_batch=2, steps=1, shuffle=False):
        for batch in step:
            model(batch)
    torch.testing.assert_close(model.running_var, plain.running_var)
