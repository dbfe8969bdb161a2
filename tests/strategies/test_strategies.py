"""Each strategy against plain PyTorch in one process."""

import json

import pytest
import torch
from helpers import (
    checks_of,
    on_ranks,
    result_of,
    sharded_study,
    steps_of,
)
from torch.nn import functional
from training_lab import PIANO, SPLIT, task_of, weights_of

from everyrank.core.seeding import seed_everything
from everyrank.tasks.specialized import collate_rows
from everyrank.train.batches import BatchSampler, read_rows


def test_an_exact_step_is_a_plain_pytorch_step(training):
    task, model, split = task_of(training, "one_step")
    step, before, means = BatchSampler(task, split).step(1), model.state_dict(), []
    running_mean = before["network.features.1.running_mean"]
    loss = 0
    for numbers in step.micro_batches:
        batch = collate_rows(task, read_rows(split, step.rows, numbers), True)
        running_mean.zero_()
        part = functional.cross_entropy(model(batch["image"]), batch["label"], reduction="sum") / 53
        part.backward()
        loss += part
        means.append(running_mean * len(numbers) / 53)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    (recorded,), weights = steps_of(training, "one_step"), weights_of(training, "one_step")
    assert norm > 0.3, "the clipping took effect"
    assert recorded["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert recorded["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(weights[name], parameter.detach(), rtol=0, atol=1e-6)
    torch.testing.assert_close(weights["network.features.1.running_mean"], sum(means))


@pytest.fixture(scope="module")
def one_process_piano(training):
    """Twenty steps with nothing but PyTorch's own loss, clipping and AdamW."""
    task, model, split = task_of(training, "piano_1")
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, records = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    sampler = BatchSampler(task, split)
    for number, recorded in enumerate(steps_of(training, "piano_1"), 1):
        step, total, count = sampler.step(number), 0, 0
        for slot, numbers in enumerate(step.micro_batches):
            seed_everything(42, number, slot, "prepare")
            batch = collate_rows(task, read_rows(split, step.rows, numbers), True)
            seed_everything(42, number, slot, "loss")
            total, count = total + task.loss(model, batch), count + (batch["targets"] >= 0).sum()
        (total / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = recorded["lr"]
        optimizer.step()
        optimizer.zero_grad()
        records.append(((total / count).item(), norm.item()))
    return records, model.state_dict()


@pytest.mark.parametrize("name", ["1", "ddp", "fsdp", "tp", "2x2", "2x2_ddp", "2x2_fsdp"])
def test_each_strategy_follows_one_process_for_twenty_steps(training, one_process_piano, name):
    records, expected = one_process_piano
    found = [(step["loss"], step["grad_norm"]) for step in steps_of(training, f"piano_{name}")]
    assert len(found) == 20
    torch.testing.assert_close(torch.tensor(found), torch.tensor(records), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights_of(training, f"piano_{name}"), expected, rtol=0, atol=2e-4)
    test_loss = result_of(training, f"piano_{name}")["metrics"]["test_loss"]
    assert test_loss == pytest.approx(
        result_of(training, "piano_1")["metrics"]["test_loss"], rel=1e-5
    )


@pytest.mark.parametrize("name", ["tp", "ddp", "fsdp", "2x2_ddp", "2x2_fsdp"])
def test_the_split_mlp_has_the_losses_of_the_unsplit_one(training, name):
    losses = [[step["loss"] for step in steps_of(training, f"mlp_{n}")] for n in (name, "1")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_each_rank_records_its_part_of_each_weight(training):
    record = json.loads((training.run("mlp_tp").folder / "rank1.json").read_text())
    shapes = {p["name"]: (p["global_shape"], p["local_shape"]) for p in record["parameters"]}
    assert shapes == {
        "widen.weight": ([32, 16], [16, 16]),
        "widen.bias": ([32], [16]),
        "narrow.weight": ([1, 32], [1, 16]),
        "narrow.bias": ([1], [1]),
    }


def test_bf16_is_used_when_asked_for_and_auto_follows_the_processor(training):
    from everyrank.train.environment import runs_bf16_natively

    assert steps_of(training, "mlp_tp_bf16")[0]["loss"] != steps_of(training, "mlp_tp")[0]["loss"]
    expected = "bf16" if runs_bf16_natively(torch.device("cpu")) else "fp32"
    assert result_of(training, "mlp_auto")["environment"]["precision"] == expected


def test_a_sharded_checkpoint_resumes_under_other_layouts(training):
    (checkpoint,) = training.run("piano_2x2_fsdp").folder.glob("checkpoints/step-00000008-*")
    resumed = PIANO | {"resume_from": checkpoint}
    experiments = {
        "fsdp": resumed | {"strategy": "fsdp"},
        "tp": resumed | SPLIT | {"strategy": "fsdp"},
        "exact": resumed,
        "other_seed": resumed | {"seed": 1},
    }
    datasets = {"songs": training.document["datasets"]["songs"]}
    study = sharded_study(training.files[0].parent / "resumed", datasets, experiments)
    on_ranks(2, study, *experiments)
    expected = weights_of(training, "piano_2x2_fsdp")
    for name in ("fsdp", "tp", "exact"):
        assert result_of(study, name)["resumed_from_step"] == 8
        assert checks_of(result_of(study, name))["exactly_once"]["passed"]
        torch.testing.assert_close(weights_of(study, name), expected, rtol=0, atol=1e-4)
    assert "another seed" in (study.layout.root / "other_seed.rank0.error").read_text()
