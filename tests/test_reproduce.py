"""`everyrank reproduce`, on runs that have been moved or that do not repeat."""

import json
import shutil
import sys

import pytest
from helpers import ROOT, flip_byte, run, sharded_study, train_here

EXPERIMENT = {"task": f"{ROOT}/tests/faulty_task.py:Faulty", "dataset": "rows", "steps": 6}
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
