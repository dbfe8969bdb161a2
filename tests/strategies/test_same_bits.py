"""The promise: one hash at every world size, on real ranks."""

import json

import pytest
import torch
from helpers import (
    result_of,
    steps_of,
)
from torch.nn import functional
from training_lab import WORLD_SIZES, task_of, weights_of

from everyrank import ShardDataset


@pytest.mark.parametrize("task", ["cnn", "piano", "mlp"])
def test_exact_gives_the_same_bytes_steps_and_metrics_at_every_world_size(training, task):
    names = [f"{task}_{size}" for size in WORLD_SIZES]
    assert [result_of(training, name)["world_size"] for name in names] == list(WORLD_SIZES)
    assert (
        len({(training.run(name).folder / "model.safetensors").read_bytes() for name in names}) == 1
    )
    for name in names[1:]:
        assert steps_of(training, name) == steps_of(training, names[0])
        assert (
            result_of(training, name)["evaluations"] == result_of(training, names[0])["evaluations"]
        )
    assert len({step["rows"] for step in steps_of(training, names[0])}) == 2, "a last step is short"


def test_a_users_own_task_gets_the_same_bits(training):
    assert (
        len({result_of(training, name)["weights_sha256"] for name in ("own_exact", "own_3")}) == 1
    )


def test_attention_in_blocks_gets_the_same_bits(training):
    assert len({result_of(training, f"long_rows_{size}")["weights_sha256"] for size in (1, 3)}) == 1


def test_batch_norm_statistics_are_saved_and_count_steps(training):
    weights = weights_of(training, "cnn_3")
    assert (
        weights["network.features.1.num_batches_tracked"] == len(steps_of(training, "cnn_3")) == 6
    )
    assert weights["network.features.1.running_mean"].abs().min() > 0


@pytest.mark.parametrize("task", ["cnn", "piano"])
def test_another_seed_gives_another_hash(training, task):
    hashes = {
        result_of(training, f"{task}_{name}")["weights_sha256"] for name in ("1", "other_seed")
    }
    assert len(hashes) == 2


def test_exact_keeps_its_bits_across_data_parallel_sizes_with_tensor_parallel(training):
    assert len({result_of(training, n)["weights_sha256"] for n in ("piano_tp", "piano_2x2")}) == 1


def test_ranks_share_each_epoch_and_each_test_sample_counts_once(training):
    records = [
        json.loads(path.read_text()) for path in training.run("cnn_3").folder.glob("rank*.json")
    ]
    assert [sum(r["epochs"][n]["samples"] for r in records) for n in (0, 1)] == [120, 120]
    evaluations = result_of(training, "cnn_3")["evaluations"]
    assert [entry["test_count"] for entry in evaluations] == [30, 30]
    assert sum(map(sum, evaluations[-1]["test_confusion"])) == 30


def test_test_loss_is_per_token_over_whole_pieces_at_any_batch_size(training):
    model = task_of(training, "piano_1")[1]
    model.eval().load_state_dict(weights_of(training, "piano_1"))
    losses = []
    for piece in ShardDataset(training.layout.data("songs") / "test"):
        tokens = torch.tensor(piece["tokens"]).long()
        for inputs, targets in zip(tokens[:-1].split(24), tokens[1:].split(24), strict=True):
            logits = model(inputs[None]).logits[0]
            losses += functional.cross_entropy(logits, targets, reduction="none").tolist()
    for name in ("piano_1", "piano_other_test_batch"):
        metrics = result_of(training, name)["metrics"]
        assert metrics["test_count"] == len(losses)
        assert metrics["test_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_idle_ranks_get_a_note(training):
    assert "1 of the 4 data-parallel ranks are idle" in training.log_of("mlp_4")


@pytest.mark.parametrize("size", WORLD_SIZES)
def test_no_library_warns_during_a_run(training, size):
    log = training.log_of(f"cnn_{size}")
    assert "finished, weights" in log
    assert [line for line in log.splitlines() if "Warning: " in line] == []


@pytest.mark.parametrize("name", ["contrastive", "mixture"])
def test_a_whole_step_loss_and_a_mixture_have_one_hash(training, name):
    hashes = {result_of(training, f"{name}_{size}")["weights_sha256"] for size in (1, 3)}
    assert len(hashes) == 1
