"""Every task trains, evaluates, checkpoints and resumes on a device that is not the CPU."""

import json
import socket
from dataclasses import replace

import pytest
from helpers import ROOT, launch_command, run

from everyrank import load_study
from everyrank.cli.doctor.examination import judge
from everyrank.cli.doctor.trial_study import make_study
from everyrank.tasks.registry import TASKS
from everyrank.utils.storage import write_record

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "tests/support/pretend_device.py"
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
        jobs = [f"{task}/{name}" for task in TASKS for name in ("one", "resumed")]
        run(*launch_command(1, SCRIPT, path, *jobs, *(f"{name}/one" for name in planted)))
    return load_study(path)


def error_of(trials, name):
    path = trials.files[0].with_name(f"{name}.error")
    return path.read_text() if path.exists() else ""


def result_of(trials, task, variation):
    return json.loads((trials.run(task).folder.with_name(variation) / "result.json").read_text())


@pytest.mark.parametrize("task", TASKS)
def test_a_task_trains_evaluates_and_resumes_to_the_same_hash(trials, task):
    assert error_of(trials, task) == ""
    whole, resumed = (result_of(trials, task, name) for name in ("one", "resumed"))
    assert all(check["passed"] for check in whole["checks"])
    assert (resumed["resumed_from_step"], resumed["evaluations"][-1]["step"]) == (2, 4)
    assert resumed["weights_sha256"] == whole["weights_sha256"]


def test_two_ranks_on_the_one_device_get_that_hash_too(trials):
    """They communicate through host memory, as ranks do that share a card."""
    run(*launch_command(2, SCRIPT, trials.files[0], *(f"{task}/two" for task in TASKS)))
    assert [judge(trials.run(task), {}).outcome for task in TASKS] == ["held"] * len(TASKS)


def counts_on(ranks):
    output = run(*launch_command(ranks, ROOT / "tests/support/count_step_work.py")).stdout
    return json.loads(output.splitlines()[-1])


@pytest.mark.long
def test_a_step_gives_the_host_little_to_do():
    found = counts_on(1)
    assert 0 < found["cnn"]["operations"] <= 100 + 4, "the fingerprint takes four"
    assert 0 < found["piano"]["operations"] <= 150
    assert all(0 < work["waits"] <= 2 for work in found.values())


@pytest.mark.long
def test_a_step_blocks_on_two_collectives_and_pickles_nothing():
    assert {(work["blocking"], work["pickled"]) for work in counts_on(2).values()} == {(2, 0)}
    assert not [path for path in ROOT.glob("src/**/*.py") if "synchronize(" in path.read_text()]


def test_a_misplaced_tensor_fails(trials):
    assert error_of(trials, "Fine") == ""
    assert "got tensors on the device and on the CPU" in error_of(trials, "Misplaced")


def test_a_request_to_a_network_fails_even_if_the_code_carries_on(trials):
    assert "the network was asked for" in error_of(trials, "Online")


def test_the_doctor_tells_other_hashes_and_failed_checks_and_crashes(trials, tmp_path):
    run, result = (
        replace(trials.run("cnn"), folder=tmp_path / "default"),
        result_of(trials, "cnn", "one"),
    )

    def finding_with(second):
        for name, stored in (("one", result), ("two", second), ("resumed", result)):
            write_record(tmp_path / name / "result.json", "result", stored)
        return judge(run, {})

    assert finding_with(result).outcome == "held"
    assert "the hashes differ" in finding_with(result | {"weights_sha256": "0" * 64}).detail
    failed = [result["checks"][0] | {"passed": False}]
    assert "exactly_once failed" in finding_with(result | {"checks": failed}).detail
    (tmp_path / "two/result.json").unlink()
    assert judge(run, {"cnn/two": "a crash"})[1:] == ("FAILED", "on 2 ranks: a crash")
