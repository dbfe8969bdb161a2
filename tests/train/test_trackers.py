"""TensorBoard and Weights & Biases, offline."""

import json

import pytest
from grpo_lab import needs
from helpers import (
    killed_after,
    on_ranks,
    own_task_study,
    sharded_study,
    steps_of,
    train_here,
)


@pytest.mark.slow
@needs("tensorboard")
@needs("wandb")
def test_trackers_get_the_steps(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    mlp = {"task": "mlp", "dataset": "rows", "epochs": 3, "trackers": ["tensorboard", "wandb"]}
    study = sharded_study(tmp_path, {"rows": {"kind": "table", "source": "demo-table"}}, {"e": mlp})
    on_ranks(2, study, "e")
    folder, losses = study.run("e").folder, [step["loss"] for step in steps_of(study, "e")]
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(loss).encode()[:12] in log.read_bytes() for loss in losses)


@pytest.mark.slow
@needs("wandb")
def test_a_restart_carries_on_in_the_same_wandb_run_and_a_rerun_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    study = own_task_study(tmp_path, "Plain", trackers=["wandb"], checkpoint_every=2)

    def runs():
        return {path.name for path in study.run("e").folder.glob("wandb/offline-run-*/*.wandb")}

    with killed_after(2):
        train_here(study)
    assert train_here(study)["resumed_from_step"] == 2
    assert len(runs()) == 1
    train_here(study, force=True)
    assert len(runs()) == 2
