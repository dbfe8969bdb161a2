"""`shard_weights`: the unsharded run's bytes, from ranks that each hold a part."""

import json

import pytest
from helpers import own_task_study, result_of, steps_of, train_here
from training_lab import SHARDED

from everyrank import EveryrankError
from everyrank.strategies.sharded.strategy import ExactSharded


def assert_same_run(study, name, other):
    folders = [study.run(each).folder for each in (name, other)]
    ours, theirs = (
        {path.parent.name: path.read_bytes() for path in folder.glob("**/model.safetensors")}
        for folder in folders
    )
    assert steps_of(study, name) == steps_of(study, other)
    assert ours == theirs
    assert result_of(study, name)["evaluations"] == result_of(study, other)["evaluations"]


@pytest.mark.parametrize(("size", "name"), [(s, n) for s, names in SHARDED.items() for n in names])
def test_a_sharded_run_is_the_unsharded_one(training, size, name):
    assert result_of(training, f"{name}_sharded_{size}")["world_size"] == size
    assert_same_run(training, f"{name}_sharded_{size}", name)


def test_those_runs_clip_their_gradients(training):
    for name in ("piano_1", "momentum_1"):
        limit = training.run(name).settings.clip_norm
        assert any(step["grad_norm"] > limit for step in steps_of(training, name))


def test_each_rank_holds_a_part_and_some_parts_are_uneven(training):
    records = sorted(training.run("piano_1_sharded_3").folder.glob("rank*.json"))
    held = [json.loads(path.read_text())["parameters"] for path in records]
    rows = [[part["local_shape"][0] for part in parts] for parts in zip(*held, strict=True)]
    assert list(map(sum, rows)) == [whole["global_shape"][0] for whole in held[0]]
    assert [11, 11, 10] in rows


def test_every_rank_writes_its_part_of_a_checkpoint(training):
    (last,) = training.run("piano_1_sharded_3").folder.glob("checkpoints/step-*")
    parts = {f"part-{rank}.safetensors" for rank in range(3)}
    assert {path.name for path in last.iterdir()} == {
        "checkpoint.json",
        "state.safetensors",
        *parts,
    }


@pytest.mark.parametrize("name", ["piano", "controlled"])
def test_a_run_resumes_with_other_ranks_and_the_setting_changed(training, name):
    assert result_of(training, f"{name}_relay")["world_sizes"] == [1, 2, 3, 4]
    assert_same_run(training, f"{name}_relay", f"{name}_1")


@pytest.mark.parametrize(
    ("name", "other"),
    [("controlled_workers", "controlled_1"), ("wide_2", "wide_1"), ("Prices_deferred", "Prices_1")],
)
def test_workers_early_sends_and_repeated_steps_change_no_bit(training, name, other):
    assert_same_run(training, name, other)


def test_an_optimizer_that_may_look_at_whole_weights_is_refused(tmp_path):
    with pytest.raises(EveryrankError, match="CountingSgd may look at a whole weight"):
        train_here(own_task_study(tmp_path, "PlainOptimizerState", shard_weights=True))


def test_ranks_that_go_to_different_blocks_stop_before_gathering_them(training):
    for rank in (0, 1):
        error = training.error_of("blocks_by_rank", rank)
        assert "do not all run the same blocks" in error


@pytest.mark.parametrize(
    ("task", "cause"),
    [("Picks", "do not all run the same blocks"), ("ReadsWeights", "outside that block's call")],
)
def test_a_model_that_cannot_go_block_by_block_is_told_the_way(tmp_path, task, cause):
    with pytest.raises(EveryrankError, match=f"{cause}.*needs_whole_weights = True"):
        train_here(own_task_study(tmp_path, task, "block_tasks.py", shard_weights=True))


def test_gradients_that_come_after_their_blocks_turn_are_caught(tmp_path, monkeypatch):
    restore = ExactSharded._restore_arguments

    def forgetful(strategy, *given):
        strategy._entered.clear()
        return restore(strategy, *given)

    monkeypatch.setattr(ExactSharded, "_restore_arguments", forgetful)
    with pytest.raises(EveryrankError, match="got gradients after its own had been sent"):
        train_here(
            own_task_study(tmp_path, "PartlyReentrant", "block_tasks.py", shard_weights=True)
        )
