"""Users' own tasks, written as people write them, keep the promise or are told."""

import json
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    checks_of,
    own_task_study,
    result_of,
    steps_of,
    train_here,
)
from training_lab import ORDINARY, WORLD_SIZES, weights_of

from everyrank.tasks.train_module import TrainModule
from everyrank.train.checkpoint import files as checkpoints
from everyrank.utils.errors import TrainingError
from everyrank.utils.user_code import load_reference


def test_a_weights_layout_in_memory_changes_nothing(training):
    torch.testing.assert_close(
        *(weights_of(training, f"awkward_{n}") for n in ("transposed", "exact"))
    )


def test_a_metric_with_its_own_count_is_averaged_in_evaluation(training):
    assert result_of(training, "awkward_exact")["metrics"]["test_three"] == 3


def test_a_checkpoint_with_numbers_for_keys_counts_as_whole(training):
    (folder,) = training.run("awkward_exact").folder.glob("checkpoints/step-*")
    assert checkpoints.verify(folder)["history"]["last_evaluation"]["test_by_class"]["11"] == 0.5


def test_a_users_modules_come_before_others_of_their_name(tmp_path, monkeypatch):
    for folder in ("mine", "theirs"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "namesake.py").write_text(f"owner = {folder!r}")
    (tmp_path / "mine/task.py").write_text("from namesake import owner")
    monkeypatch.syspath_prepend(tmp_path / "theirs")
    assert load_reference(f"{tmp_path}/mine/task.py:owner") == "mine"


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_has_one_hash_in_two_launches_of_other_sizes(training, name):
    assert len({result_of(training, f"{name}_{size}")["weights_sha256"] for size in (1, 2)}) == 1


def test_no_sum_is_taken_for_a_mean(training):
    for size in WORLD_SIZES:
        assert "seems to return a mean" not in training.log_of(f"mlp_{size}")


def test_a_submodule_left_in_evaluation_mode_stays_there(training):
    weights = weights_of(training, "FrozenBackbone_2")
    assert (weights["0.num_batches_tracked"], weights["0.running_mean"].any()) == (0, False)
    assert weights["2.num_batches_tracked"] == 4


@pytest.mark.parametrize("name", ["Prices", "SharedGradients"])
def test_exact_follows_ddp(training, name):
    exact, ddp = (weights_of(training, f"{name}_{how}") for how in (2, "ddp"))
    torch.testing.assert_close(exact, ddp, rtol=1e-4, atol=1e-6)
    norms = ([step["grad_norm"] for step in steps_of(training, f"{name}_{n}")] for n in (2, "ddp"))
    assert next(norms) == pytest.approx(next(norms), rel=1e-4)


def test_a_tiny_loss_with_a_large_rate_learns_as_the_plain_one_does(training):
    tiny, plain = (weights_of(training, f"{name}_2") for name in ("TinyLoss", "Unscaled"))
    torch.testing.assert_close(tiny, plain)


def test_a_users_tensor_parallel_plan_splits_their_layers(training):
    rank = json.loads((training.run("own_plan_split").folder / "rank1.json").read_text())
    assert rank["parameters"][0]["local_shape"] == [4, 16]
    torch.testing.assert_close(*(weights_of(training, f"own_plan_{n}") for n in ("split", "whole")))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("UnseededGenerator", "make_batch gave other bits.*default_rng"),
        ("SeededGenerator", "make_batch gave other bits.*default_rng"),
        ("ChangesItsSamples", "make_batch gave other bits.*changes its samples"),
        ("CountsItsCalls", "loss gave other bits"),
    ],
)
def test_code_that_cannot_repeat_is_stopped_at_step_one(tmp_path, task, message):
    study = own_task_study(tmp_path, task, checkpoint_every=1)
    with pytest.raises(TrainingError, match=message):
        train_here(study)
    assert not list(study.run("e").folder.glob("checkpoints/step-*"))
    allowed = own_task_study(tmp_path, task, check_repeatable=False, parity_steps=0)
    assert "repeatable" not in checks_of(train_here(allowed))


@pytest.mark.parametrize("task", ["StateInUnsavedBuffer", "Scaled", "ComplexWeights", "Lazy"])
def test_all_state_survives_a_checkpoint(tmp_path, task):
    settings = {"checkpoint_every": 2, "model": {"scale": 1e-12}, "optimizer": {"eps": 1e-20}}
    whole = train_here(study := own_task_study(tmp_path / "a", task, **settings))
    first = min(study.run("e").folder.glob("checkpoints/step-*"))
    resumed = train_here(own_task_study(tmp_path / "b", task, resume_from=first, **settings))
    assert (resumed["resumed_from_step"], resumed["weights_sha256"]) == (2, whole["weights_sha256"])


def test_running_out_of_memory_names_the_settings_to_change(tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)out of memory.*lower micro_batch, now 4"):
        train_here(own_task_study(tmp_path, "OutOfMemory"))


@pytest.mark.parametrize("parity_steps", [0, 3])
def test_caches_in_buffers_are_left_alone(tmp_path, parity_steps):
    plain = train_here(own_task_study(tmp_path / "a", "Plain"))
    cached = train_here(
        own_task_study(tmp_path / "b", "CachesInBuffers", parity_steps=parity_steps)
    )
    assert cached["weights_sha256"] == plain["weights_sha256"]
    assert all(check["passed"] for check in cached["checks"])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_part_of_a_pretrained_model_trains_unless_it_is_frozen(frozen):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    encoder = BertModel(BertConfig(**sizes)).eval().requires_grad_(not frozen).encoder
    model = torch.nn.Sequential(encoder, torch.nn.Linear(8, 2))
    task = SimpleNamespace(settings=SimpleNamespace(freeze=()))
    TrainModule(task, model, torch.device("cpu"), bf16=False).train()
    assert {module.training for module in encoder.modules()} == {not frozen}
