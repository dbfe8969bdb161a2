"""Every task trains, evaluates, checkpoints and resumes on a device that is not the CPU."""

import json
import socket

import pytest
from helpers import ROOT, launch_command, run

from everyrank import load_study
from everyrank.doctor.examination import judge
from everyrank.doctor.trial_study import make_study
from everyrank.tasks.registry import TASKS

FAULTS = """
import contextlib, socket
import torch
from everyrank import Task

class Fine(Task):
    def build_model(self):
        return torch.nn.Linear(16, 2)

    def loss(self, model, batch):
        assert not batch["features"].is_cpu
        return model(batch["features"]).square().sum()

class Misplaced(Fine):
    def loss(self, model, batch):
        return (model(batch["features"]) * torch.ones(2)).sum()

class Online(Fine):
    def build_model(self):
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.settings.model["port"])).close()
        return super().build_model()
"""


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend")
    path = make_study(folder, "cpu")[0].files[0]
    (folder / "faults.py").write_text(FAULTS)
    document, planted = json.loads(path.read_text()), ("Fine", "Misplaced", "Online")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in planted:
            own = {"task": f"{folder}/faults.py:{name}", "model": {"port": server.getsockname()[1]}}
            document["experiments"][name] = document["experiments"]["mlp"] | own
        path.write_text(json.dumps(document))
        script = ROOT / "tests/pretend_device.py"
        run(*launch_command(1, script, path, *(f"{name}/one" for name in (*TASKS, *planted))))
    # Two ranks on the one device talk through host memory, as they do when they share a card.
    jobs = [f"{task}/{name}" for task in TASKS for name in ("two", "resumed")]
    if not any((folder / f"{task}.error").exists() for task in TASKS):
        run(*launch_command(2, script, path, *jobs))
    return load_study(path)


def error_of(trials, name):
    path = trials.files[0].with_name(f"{name}.error")
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize("task", TASKS)
def test_a_task_has_one_hash_on_one_rank_on_two_and_across_a_resume(trials, task):
    assert error_of(trials, task) == ""
    assert judge(trials.run(task), {}).outcome == "held"
    result = json.loads((trials.run(task).folder.with_name("resumed") / "result.json").read_text())
    assert (result["resumed_from_step"], result["evaluations"][-1]["step"]) == (2, 4)


def test_a_misplaced_tensor_fails(trials):
    assert error_of(trials, "Fine") == ""
    assert "got tensors on the device and on the CPU" in error_of(trials, "Misplaced")


def test_a_request_to_a_network_fails_even_if_the_code_carries_on(trials):
    assert "the network was asked for" in error_of(trials, "Online")


def test_the_doctor_tells_other_hashes_and_failed_checks_and_crashes(trials):
    run, path = trials.run("cnn"), trials.run("cnn").folder.with_name("two") / "result.json"
    stored = path.read_text()
    result = json.loads(stored)
    try:
        path.write_text(json.dumps(result | {"weights_sha256": "0" * 64}))
        assert "the hashes differ" in judge(run, {}).detail
        result["checks"][0]["passed"] = False
        path.write_text(json.dumps(result))
        assert "exactly_once failed" in judge(run, {}).detail
        path.unlink()
        assert judge(run, {"cnn/two": "a crash"})[1:] == ("FAILED", "on 2 ranks: a crash")
    finally:
        path.write_text(stored)
