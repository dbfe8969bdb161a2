"""`tensor_slices`: one file at any tensor-parallel size."""

import copy

import pytest
import torch
from helpers import own_task_study, result_of, steps_of, train_here
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from training_lab import SLICED

from everyrank import EveryrankError
from everyrank.strategies.slices import collectives
from everyrank.strategies.slices.collectives import Slicing
from everyrank.strategies.slices.layers import slice_model

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


@pytest.mark.parametrize("name", SLICED)
def test_every_layout_gives_the_same_file_and_the_same_fingerprints(training, name):
    runs = [f"sliced_{name}_{size}x{split}" for size, split, _ in SLICED[name][1]]
    assert len({result_of(training, run)["weights_sha256"] for run in runs}) == 1
    assert all(steps_of(training, run) == steps_of(training, runs[0]) for run in runs)


def test_a_run_resumes_at_other_tensor_parallel_sizes(training):
    relay, whole = (result_of(training, name) for name in ("sliced_relay", "sliced_mlp_1x1"))
    assert (relay["world_sizes"], relay["resumed_from_step"]) == ([1, 2, 3, 4], 3)
    for name in ("model.safetensors", "ema/model.safetensors"):
        assert relay["files"][name] == whole["files"][name]
    assert max(step["grad_norm"] for step in steps_of(training, "sliced_relay")) > 0.1, "clipped"


@pytest.mark.parametrize(("count", "ranks"), [(4, 2), (6, 2), (6, 3), (12, 4), (15, 5), (7, 7)])
def test_the_ranks_subtrees_make_up_the_one_tree(count, ranks):
    torch.manual_seed(count)
    parts = list(torch.randn(count, 200) * 10 ** torch.empty(count, 200).uniform_(-4, 4))
    leaves, root, each = {(n, n + 1): t for n, t in enumerate(parts)}, (0, count), count // ranks
    sent = {
        node: collectives._sum_of(node, leaves)
        for first in range(0, count, each)
        for node in collectives._largest_nodes_in(range(first, first + each), root)
    }
    assert collectives._sum_of(root, sent).equal(Slicing(count, None).tree_sum(parts))
    assert not sum(parts).equal(Slicing(count, None).tree_sum(parts))


def test_sliced_layers_compute_what_whole_ones_do():
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(5, 12), nn.SiLU(), nn.Linear(12, 3)).double()
    sliced, rows = copy.deepcopy(whole), torch.randn(7, 5, dtype=torch.float64)
    slice_model(sliced, PLAN, Slicing(3, None), None)
    for model in (whole, sliced):
        model(rows).square().sum().backward()
    for ours, theirs in zip(sliced.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_each_slice_has_a_dropout_mask_of_its_own():
    model = nn.Sequential(nn.Linear(1, 128), nn.Dropout(0.5))
    slice_model(model, {"0": ColwiseParallel()}, Slicing(2, None), None)
    (first, second), (later, _) = (model(torch.ones(1, 1)).parts for _ in range(2))
    assert not (first == 0).equal(second == 0)
    assert not (first == 0).equal(later == 0)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"0": RowwiseParallel()}, "0 has 5 features to split, which 3 does not divide"),
        ({"1": ColwiseParallel()}, "1 is a SiLU"),
        ({"0": SequenceParallel()}, "splits 0 by SequenceParallel"),
    ],
)
def test_a_plan_that_cannot_be_sliced_is_refused(plan, cause):
    with pytest.raises(EveryrankError, match=cause):
        slice_model(nn.Sequential(nn.Linear(5, 12), nn.SiLU()), plan, Slicing(3, None), None)


def test_slices_are_compared_and_sampled_entry_by_entry(monkeypatch):
    model = nn.Sequential(nn.Linear(1, 128))
    slice_model(model, {"0": ColwiseParallel()}, Slicing(2, None), None)
    zeros = model(torch.ones(1, 1)).detach() * 0
    assert all(part.all() for part in (zeros == 0).parts)
    state = torch.get_rng_state()
    second = torch.normal(zeros, 1.0).parts[1]
    zeros.parts = zeros.parts[1:]
    monkeypatch.setattr(Slicing, "local", range(1, 2))
    torch.set_rng_state(state)
    assert torch.normal(zeros, 1.0).parts[0].equal(second), "as on a rank with that slice alone"


@pytest.mark.parametrize("read", [lambda x: x.max().item(), lambda x: bool(x.max() > 0)])
def test_a_python_number_from_one_slice_is_refused(read):
    model = nn.Sequential(nn.Linear(1, 4))
    slice_model(model, {"0": ColwiseParallel()}, Slicing(2, None), None)
    with pytest.raises(EveryrankError, match="each rank would get another value"):
        read(model(torch.ones(1)))


def test_writing_slices_into_a_whole_tensor_is_refused():
    model = nn.Sequential(nn.Linear(1, 4))
    slice_model(model, {"0": ColwiseParallel()}, Slicing(2, None), None)
    with pytest.raises(EveryrankError, match="into a whole tensor"):
        torch.zeros(2).add_(model(torch.ones(1)))


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("WithPlan", {"tensor_slices": 3, "tensor_parallel": 2}, "a multiple of tensor_parallel"),
        ("WithPlan", {"tensor_slices": 2, "strategy": "ddp"}, "goes with strategy exact"),
        ("WithPlan", {"tensor_slices": 2, "threads": 2}, "threads would round"),
    ],
)
def test_settings_that_cannot_keep_one_hash_are_refused(tmp_path, task, settings, cause):
    with pytest.raises(EveryrankError, match=cause):
        train_here(own_task_study(tmp_path, task, **settings))
