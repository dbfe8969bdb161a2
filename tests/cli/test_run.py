"""`everyrank run`."""

import json
import os
import re
import sys

import pytest
from helpers import run, snakemake_command, write_study

from everyrank import load_study
from everyrank.cli import main
from everyrank.study.state import StudyState

TASK = """
import torch
from everyrank import Task

class Mine(Task):
    def build_model(self):
        return torch.nn.Linear(self.settings.model["inputs"], 1)

    def loss(self, model, batch):
        return model(batch["features"]).square().sum()
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr("everyrank.workflow.launch.rank.fix_hash_seed", lambda: None)
    (tmp_path / "task.py").write_text(TASK)
    experiment = {"task": f"{tmp_path}/task.py:Mine", "dataset": "rows", "model": {"inputs": 16}}
    experiment |= {"world_size": 2, "epochs": 2, "sweep": {"seed": [1, 2]}}
    rows = {"kind": "table", "source": "demo-table"}
    return write_study(tmp_path, {"rows": rows}, {"e": experiment})


def test_the_pipeline_accepts_its_result_and_a_trial_leaves_that_alone(study):
    def current():
        state = StudyState(load_study(study))
        return [state.result(run) for run in state.study.runs]

    assert main(["run", str(study), "e"]) == 0
    first, second = current()
    assert (first["metrics"]["steps"], second) == (2, None)
    assert (
        main(["run", str(study), "e", "seed-1", "--steps", "3", "--set", "optimizer.lr=0.5"]) == 0
    )
    assert current() == [first, None]
    trial = json.loads((study.parent / "results/trials/e/seed-1/result.json").read_text())
    assert (trial["metrics"]["steps"], trial["settings"]["seed"]) == (3, 1)
    assert trial["settings"]["optimizer"]["lr"] == 0.5


def test_an_error_in_a_task_comes_last_with_only_the_users_frames(study):
    command = [sys.executable, "-m", "everyrank", "run", study, "e", "--set", "model.inputs=3"]
    done = run(*command, check=False)
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("RuntimeError: mat1 and mat2 shapes")
    assert [line for line in done.stdout.splitlines() if line.startswith("  File")] == [
        f'  File "{study.parent}/task.py", line 10, in loss'
    ]


def test_after_an_edit_it_parses_few_files_and_imports_no_library_that_the_task_lacks(study):
    assert main(["run", str(study), "e"]) == 0
    (study.parent / "task.py").write_text(TASK.replace("square", "abs"))
    script = """
import sys
from unittest.mock import patch
from everyrank.cli import main
from everyrank.utils import import_graph
with patch.object(import_graph, "_parsed", wraps=import_graph._parsed) as parsed:
    assert main(sys.argv[1:]) == 0
assert 0 < parsed.call_count < 10, parsed.call_count
assert "transformers" not in sys.modules
"""
    assert "finished, weights" in run(sys.executable, "-c", script, "run", study, "e").stdout


def test_a_read_only_results_folder_gets_a_plain_message(study):
    (results := study.parent / "results").mkdir(mode=0o555)
    # Root may write anywhere, until it gives that right up.
    as_a_user = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    for command in (
        [sys.executable, "-m", "everyrank", "run", study, "e"],
        snakemake_command(study),
    ):
        done = run(*as_a_user, *command, cwd=study.parent, check=False)
        assert done.returncode == 1
        assert re.search(f"{results}.*: Permission denied. Make it accessible", done.stdout)
        assert "Traceback" not in done.stdout
