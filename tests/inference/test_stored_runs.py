"""A stored run is used with its own code, models and samples, wherever the command runs."""

import json
import sys

import numpy as np
import pytest
import torch
from helpers import run, sharded_study, train_here

from everyrank import load_model
from everyrank.inference.scoring import also_test, evaluate

TASK = """
import net
from everyrank import Task

class Mine(Task):
    def build_model(self):
        return net.build()

    def loss(self, model, batch):
        return model(batch["features"]).square().sum()
"""
NET = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(16, 2), nn.{}())\n"
DEMO = {"rows": {"kind": "table", "source": "demo-table"}}


def test_two_tasks_each_get_their_own_net(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    runs = {}
    for name in ("Tanh", "ReLU"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        (tmp_path / name / "task.py").write_text(TASK)
        (tmp_path / name / "net.py").write_text(NET.format(name))
        experiment = {"task": "task.py:Mine", "dataset": "rows", "steps": 1}
        study = sharded_study(tmp_path / name, DEMO, {"e": experiment})
        train_here(study)
        runs[name] = study.run("e").folder
    for name in ("Tanh", "ReLU", "Tanh"):  # All from the second task's folder.
        assert type(load_model(runs[name])[1]).__name__ == name
    link = tmp_path / "links/e/default/model.safetensors"
    link.parent.mkdir(parents=True)
    link.symlink_to(runs["Tanh"] / "model.safetensors")
    for path in (link, link.parent):
        assert type(load_model(path)[1]) is torch.nn.Tanh


def test_training_samples_are_known_by_their_content(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dice = np.random.RandomState(0)
    lines = [f"{a:.4f},{b:.4f},{n % 2}\n" for n, (a, b) in enumerate(dice.randn(60, 2))]
    for name, rows in (("rows", lines[:50]), ("copy", lines[:50]), ("mixed", lines[::-1])):
        (tmp_path / f"{name}.csv").write_text("a,b,label\n" + "".join(rows))
    datasets = {name: {"kind": "table", "source": f"{name}.csv"} for name in ("rows", "mixed")}
    experiment = {"task": "mlp", "dataset": "rows", "epochs": 1, "also_test_on": ["mixed"]}
    study = sharded_study(tmp_path, datasets, {"mlp": experiment})
    result, folder = train_here(study, "mlp"), study.run("mlp").folder
    also_test(study, study.run("mlp"))
    tested = json.loads((folder / "also_tested/mixed.json").read_text())
    assert tested["metrics"]["test_mixed_trained_on"] == 40
    monkeypatch.chdir(tmp_path / "results")
    for source in ("../rows.csv", "../copy.csv"):
        scores = evaluate(folder, source, {})
        assert (scores["samples"], scores["trained_on"]) == (10, 0)
        assert scores["loss"] == result["metrics"]["test_loss"]
    capsys.readouterr()
    scores = evaluate(folder, "../mixed.csv", {})
    assert (scores["trained_on"], scores["samples"], scores["whole_samples"]) == (40, 20, 60)
    assert "mlp/default trained on 40 of the 60 scored samples" in capsys.readouterr().out


HUB_TASK = TASK.replace("import net", "from transformers import AutoConfig").replace(
    "return net.build()",
    "import torch\n        return torch.nn.Linear(16, AutoConfig.from_pretrained('lab/m').n_head)",
)
HUB_SCRIPT = """
import os, pathlib
from everyrank import load_model, load_study
from everyrank.train.job import Job, train
study = load_study("study.yaml")
main = pathlib.Path(os.environ["HF_HUB_CACHE"], "models--lab--m/refs/main")
for name, commit in (("before", "a"), ("after", "b")):
    main.write_text(commit * 40)
    train(Job.from_study(study, study.run(name)))
print([load_model(run.folder).out_features for run in study.runs])
"""


@pytest.mark.slow
def test_a_hub_model_in_a_custom_task_stays_at_its_first_commit(tmp_path):
    repository = tmp_path / "hub/models--lab--m"
    (repository / "refs").mkdir(parents=True)
    for commit, heads in (("a", 2), ("b", 3)):
        (repository / "snapshots" / (commit * 40)).mkdir(parents=True)
        config = json.dumps({"model_type": "gpt2", "n_head": heads})
        (repository / "snapshots" / (commit * 40) / "config.json").write_text(config)
    (tmp_path / "task.py").write_text(HUB_TASK)
    experiment = {"task": f"{tmp_path}/task.py:Mine", "dataset": "rows", "steps": 1}
    sharded_study(tmp_path, DEMO, {"before": experiment, "after": experiment})
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    output = run(sys.executable, "-c", HUB_SCRIPT, cwd=tmp_path, env=offline).stdout
    assert output.splitlines()[-1] == "[2, 2]"
    assert json.loads((tmp_path / "results/pins.json").read_text())["commits"] == {
        "lab/m": "a" * 40
    }
