"""`ExactTrainer`, beside transformers' own Trainer."""

import json
import math
import re

import pytest
import torch
from helpers import ROOT, torchrun
from safetensors.torch import load_file, save_file
from trainer_runs import STATEFUL, outcome, stateful_trainer, trainer_of
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from everyrank import EveryrankError, ExactTrainer
from everyrank.core.transformers_state import dynamic_ropes, reset_ropes


@pytest.mark.slow
def test_one_hash_on_one_two_and_three_ranks_and_across_a_resume(tmp_path):
    found = []
    for ranks in (1, 2, 3):
        folder, checkpoint = tmp_path / str(ranks), tmp_path / "1/exact/checkpoint-2"
        torchrun(ranks, ROOT / "tests/support/trainer_runs.py", folder, checkpoint, cwd=tmp_path)
        found.append(json.loads((folder / "outcomes.json").read_text()))
    assert len({run["stock"]["weights"] for run in found}) == 3
    assert len({run[name]["weights"] for run in found for name in ("exact", "resumed")}) == 1
    for name in ("exact", "early", *STATEFUL):
        assert len({(run[name]["weights"], *run[name]["eval_loss"]) for run in found}) == 1
    assert found[0]["early"]["steps"] < 60
    assert [run["evaluated_here"] for run in found] == [3, 2, 1]
    for example in ("exact_trainer.py", "own_loop.py"):
        (printed,) = {run[example] for run in found}
        assert re.fullmatch("[0-9a-f]{64}", printed)


@pytest.mark.parametrize("classifies", [False, True])
def test_its_losses_follow_the_stock_trainers_on_the_same_batches(tmp_path, classifies):
    same = {"dropout": 0, "classifies": classifies, "train_sampling_strategy": "sequential"}
    ours = outcome(trainer_of(tmp_path, **same))
    stock = outcome(trainer_of(tmp_path, Trainer, gradient_accumulation_steps=6, **same))
    assert len(ours["loss"]) == 6
    for key in ("loss", "eval_loss"):
        assert ours[key] == pytest.approx(stock[key], rel=1e-4)


def test_it_resumes_to_the_same_hash_and_only_with_the_same_plan(tmp_path):
    whole, checkpoint = outcome(trainer_of(tmp_path)), tmp_path / "checkpoint-4"
    resumed = trainer_of(tmp_path / "again")
    assert outcome(resumed, checkpoint) == whole
    assert [epoch["used"] for epoch in resumed.ledger] == [15]
    with pytest.raises(EveryrankError, match="set the seed back to 42"):
        outcome(trainer_of(tmp_path, seed=1), checkpoint)
    early = {"callbacks": [EarlyStoppingCallback()], "load_best_model_at_end": True}
    with pytest.raises(EveryrankError, match="set restore_callback_states_from_checkpoint"):
        outcome(trainer_of(tmp_path, **early), checkpoint)
    (checkpoint / "optimizer.pt").unlink()
    with pytest.raises(EveryrankError, match="save_only_model"):
        outcome(trainer_of(tmp_path), checkpoint)


def test_a_checkpoint_at_an_epochs_end_has_that_epochs_evaluation_behind_it(tmp_path):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}
    plateau |= {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
    plateau |= {"save_steps": 3, "num_train_epochs": 3}
    whole = outcome(trainer_of(tmp_path, **plateau))
    assert outcome(trainer_of(tmp_path / "again", **plateau), tmp_path / "checkpoint-3") == whole


class OwnOrder(ExactTrainer):
    def _get_train_sampler(self, dataset=None):
        return range(3)


class EndsEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = True


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"gradient_accumulation_steps": 2}, "global_batch takes its place"),
        ({"dataloader_drop_last": True}, "remove dataloader_drop_last"),
        ({"auto_find_batch_size": True}, "remove auto_find_batch_size"),
        ({"train_sampling_strategy": "group_by_length"}, "random or sequential"),
        ({"include_num_input_tokens_seen": "all"}, "equally busy ranks"),
        ({"optim": "lomo"}, "choose another optim"),
        ({"kind": OwnOrder}, "remove your _get_train_sampler"),
        ({"callbacks": [EndsEpochs()]}, "leave samples unused"),
    ],
)
def test_what_it_cannot_honour_is_refused(tmp_path, given, cause):
    with pytest.raises(EveryrankError, match=cause):
        outcome(trainer_of(tmp_path, **given))


def test_a_mixtral_resumes_with_its_experts_and_a_missed_weight_is_an_error(tmp_path):
    whole = outcome(stateful_trainer(tmp_path, "mixtral"))["weights"]
    checkpoint = tmp_path / "checkpoint-2"
    assert outcome(stateful_trainer(tmp_path / "again", "mixtral"), checkpoint)["weights"] == whole
    stored = load_file(checkpoint / "model.safetensors")
    for change in (lambda: stored["lm_head.weight"].add_(1), lambda: stored.pop("lm_head.weight")):
        change()
        save_file(stored, checkpoint / "model.safetensors", metadata={"format": "pt"})
        with pytest.raises(EveryrankError, match=r"1 weights did not load.*lm_head"):
            outcome(stateful_trainer(tmp_path / "again", "mixtral"), checkpoint)


def test_a_micro_batch_without_a_scored_token_leaves_the_log_finite(tmp_path):
    trainer = stateful_trainer(tmp_path, "seeded_collator", mlm_probability=0.05)
    assert all(map(math.isfinite, outcome(trainer)["loss"]))


def test_dynamic_rope_forgets_the_last_batch(tmp_path):
    model = stateful_trainer(tmp_path, "dynamic_rope").model.eval()
    short, long = torch.arange(6)[None], torch.arange(20)[None]
    before = model(short).logits
    model(long)
    assert not model(short).logits.equal(before)
    reset_ropes(dynamic_ropes(model.modules()))
    assert model(short).logits.equal(before)
