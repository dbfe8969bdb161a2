"""`everyrank reproduce`, on runs that have been moved or that do not repeat."""

import json
import shutil
import sys

import pytest
from helpers import ROOT, flip_byte, replay_here, run, sharded_study, train_here

from everyrank import cli
from everyrank.cli.reproduce import command as reproducing
from everyrank.tasks.optimization import Schedule
from everyrank.train import environment
from everyrank.utils.errors import DataError

EXPERIMENT = {"task": f"{ROOT}/tests/support/faulty_task.py:Faulty", "dataset": "rows", "steps": 6}
EXPERIMENT |= {"global_batch": 8, "micro_batch": 4}


@pytest.fixture
def moved(tmp_path):
    """A run that started from another, in a results folder that has moved and lost its shards."""
    datasets = {"rows": {"kind": "table", "source": "demo-table", "split": {"train": 1}}}
    experiments = {"first": EXPERIMENT, "e": EXPERIMENT | {"init_from": "first"}}
    study = sharded_study(tmp_path / "lab", datasets, experiments)
    for name in experiments:
        train_here(study, name)
    shutil.rmtree(study.layout.root / "data")
    return study.layout.root.rename(tmp_path / "elsewhere") / "runs/e/default"


def reproduce(folder, *arguments, fault=",,"):
    arguments = [sys.executable, "-m", "everyrank.cli", "reproduce", folder, *arguments]
    return run(*arguments, check=False, env={"FAULT": fault})


@pytest.mark.slow
def test_it_confirms_a_moved_run_on_another_world_size(moved):
    done = reproduce(moved, "--world-size", 2)
    recorded = json.loads((moved / "result.json").read_text())["weights_sha256"]
    assert done.returncode == 0, done.stdout
    assert f"{recorded} (world size 2)" in done.stdout


def test_it_refuses_changed_weights_and_changed_first_weights(moved):
    flip_byte(moved.parent.parent / "first/default/model.safetensors", -1)
    assert "are gone or have changed" in reproduce(moved).stdout
    flip_byte(moved / "model.safetensors", -1)
    assert "does not have the hash" in reproduce(moved).stdout


def test_it_names_the_first_step_that_differs_and_the_environment(moved):
    record = json.loads((moved / "result.json").read_text())
    record["environment"]["torch"] = "2.0.0"
    (moved / "result.json").write_text(json.dumps(record))
    done = reproduce(moved, fault="double,0,9")
    assert done.returncode == 1
    assert "The first step that differs is step 5" in done.stdout
    assert "torch: 2.0.0 then" in done.stdout


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run with checkpoints of steps 2, 4 and 6, whose second run trains in this process."""

    replay_here(monkeypatch)
    split = {"train": 0.75, "test": 0.25}
    datasets = {"rows": {"kind": "table", "source": "demo-table", "split": split}}
    study = sharded_study(tmp_path, datasets, {"e": EXPERIMENT | {"checkpoint_every": 2}})
    train_here(study)
    return study.run("e").folder


def scale_the_rate(monkeypatch, factor):
    rate = Schedule.rate
    monkeypatch.setattr(Schedule, "rate", lambda *arguments: rate(*arguments) * factor)


def said(capfd, folder, *arguments, status):
    capfd.readouterr()
    assert cli.main(["reproduce", str(folder), *map(str, arguments)]) == status
    return "".join(capfd.readouterr())


def test_on_other_hardware_it_says_so_and_how_close_the_runs_came(stored, monkeypatch, capfd):
    scale_the_rate(monkeypatch, 1.0005)
    assert "hardware" not in said(capfd, stored, status=1)
    monkeypatch.setattr(environment, "processor", lambda: "another")
    output = said(capfd, stored, "--keep", stored / "again", status=1)
    assert "The hardware differs, and that alone changes the hash" in output
    assert "train with portable: true" in output
    assert "large for rounding" not in output
    assert "may count too" not in output
    then, now = (
        json.loads((folder / "result.json").read_text())["metrics"]["test_loss"]
        for folder in (stored, stored / "again")
    )
    assert f"test_loss: {then:.6g} then, {now:.6g} now ({now - then:+.1e})" in output
    assert 0 < float(output.partition("is at most ")[2].partition(",")[0]) < 1e-3


def test_the_hardware_is_not_blamed_for_everything(stored, monkeypatch, capfd):
    scale_the_rate(monkeypatch, 100)
    monkeypatch.setattr(environment, "processor", lambda: "another")
    monkeypatch.setattr("platform.python_version", lambda: "4.0")
    output = said(capfd, stored, status=1)
    assert "is large for rounding. These may count too: python." in output


def test_a_replay_trains_from_one_checkpoint_to_the_next_and_no_further(stored, tmp_path, capfd):
    files = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    for start in (2, 4):
        kept = tmp_path / f"from-{start}"
        output = said(capfd, stored, "--from-step", start, "--keep", kept, status=0)
        assert f"resuming from step {start}" in output
        assert "tensors are the same, bit for bit" in output
        assert [int(path.name.split("-")[1]) for path in kept.glob("*/step-*")] == [start + 2]
    assert files == {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}


def test_a_replay_that_ends_elsewhere_names_the_tensors_and_the_step(stored, monkeypatch, capfd):
    scale_the_rate(monkeypatch, 1.0005)
    monkeypatch.setattr(environment, "processor", lambda: "another")
    output = said(capfd, stored, "--from-step", 2, status=1)
    assert "tensors differ, such as:\n  - model/0." in output
    assert "The first step that differs is step 3" in output
    assert "The hardware differs" in output


def test_a_replay_refuses_other_steps_and_damaged_checkpoints(stored):
    for step in (0, 3, 6):
        with pytest.raises(DataError, match="Its checkpoints are of steps 2, 4, 6"):
            reproducing.reproduce(stored, from_step=step)
    first, second, _ = sorted(stored.glob("checkpoints/step-*"))
    flip_byte(next(second.glob("*.safetensors")), -1)
    with pytest.raises(DataError, match="cut short or changed"):
        reproducing.reproduce(stored, from_step=2)
    shutil.rmtree(first)
    shutil.rmtree(second)
    with pytest.raises(DataError, match="has only that of step 6"):
        reproducing.reproduce(stored, from_step=6)
