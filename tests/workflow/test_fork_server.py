"""Lone ranks that are forked from a process which has imported torch."""

import json
import os
import subprocess

import psutil
import pytest
from helpers import (
    launch_command,
    sharded_study,
    snakemake,
    train_here,
    wait_until,
    write_study,
)

from everyrank import load_study
from everyrank.workflow.launch import forking

pytestmark = pytest.mark.slow
SCRIPT = """
import json, os, signal, sys, time
from everyrank.workflow.launch.rank import run_as_rank

def work():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    print(json.dumps([os.getpid(), "torch" in sys.modules, os.environ.get("MARK")]))
    exec(sys.argv[1])

run_as_rank(work)
"""
TASK = """
from pathlib import Path
import psutil
from torch import nn
from everyrank import Task

class Mine(Task):
    def build_model(self):
        server = psutil.Process().parents()[1]
        if "fork_server.py" in " ".join(server.cmdline()):
            Path(__file__).with_name(f"server-{self.settings.seed}").write_text(str(server.pid))
        sizes = len(self.info["columns"]), len(self.info["classes"])
        return nn.Sequential(nn.Dropout(), nn.Linear(*sizes))

    def loss(self, model, batch):
        logits = model(batch["features"])
        return nn.functional.cross_entropy(logits, batch["label"], reduction="sum")
"""


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    """The variables that a pipeline gives its jobs. A sleeping process stands in for it."""
    folder = tmp_path_factory.mktemp("f")
    (folder / "script.py").write_text(SCRIPT)
    with subprocess.Popen(["sleep", "900"]) as pipeline:
        yield folder, os.environ | {forking._OFFER: f"{pipeline.pid}:{folder}"}
        pipeline.kill()


def launch(offered, code, **variables):
    folder, environment = offered
    command = launch_command(1, folder / "script.py", code)
    return subprocess.Popen(command, env=environment | variables, stdout=subprocess.PIPE, text=True)


def start(offered, code, **variables):
    job = launch(offered, code, **variables)
    pid, has_torch, mark = json.loads(next(line for line in job.stdout if line.startswith("[")))
    assert (has_torch, mark) == (True, variables.get("MARK"))
    return job, pid


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ending(job):
    """`communicate` would pass over what `start` has read ahead."""
    with job.stdout:
        return job.wait(60), job.stdout.read()


def test_a_rank_that_fails_or_is_killed_costs_no_other(offered):
    other, _ = start(offered, "time.sleep(600)")
    status, output = ending(start(offered, "1 / 0")[0])
    assert (status, "ZeroDivisionError" in output) == (1, True)
    killed = start(offered, "os.kill(os.getpid(), signal.SIGKILL)")[0]
    status, output = ending(killed)
    assert (status, output.count("the ranks start again")) == (137, 2)
    assert "error: rank 0 was killed by SIGKILL" in output
    assert ending(start(offered, "print('done')")[0]) == (0, "done\n")
    other.terminate()
    assert ending(other)[0] == 7


def test_a_rank_ends_with_its_launcher(offered):
    job, pid = start(offered, "time.sleep(600)")
    job.kill()
    ending(job)
    wait_until(lambda: not is_running(pid), 30)


def test_another_environment_has_its_own_server_whose_death_costs_no_run(offered):
    job, pid = start(offered, "time.sleep(600)", MARK="own")
    server = psutil.Process(pid).parents()[1]
    assert forking.fork_server.__file__ in server.cmdline()
    server.kill()
    wait_until(lambda: not is_running(server.pid), 30)
    job.terminate()
    assert ending(job)[0] == 7
    status, output = ending(launch(offered, "pass", MARK="own"))
    assert status == 0
    assert "starting without the fork server" in output
    assert 'false, "own"]' in output


def test_a_sweep_has_the_hashes_of_runs_on_their_own_and_leaves_no_server(tmp_path):
    rows = {"kind": "table", "source": "demo-table", "audit": {"world_size": 1}}
    (tmp_path / "mine.py").write_text(TASK)
    task = f"{tmp_path}/mine.py:Mine"
    sweep = {"task": task, "dataset": "rows", "steps": 3, "sweep": {"seed": [1, 2, 3, 4]}}
    study = write_study(tmp_path, {"rows": rows}, {"e": sweep})
    snakemake(study, "e")
    servers = {int(path.read_text()) for path in tmp_path.glob("server-*")}
    assert (len(servers), len(list(tmp_path.glob("server-*")))) == (1, 4)
    wait_until(lambda: not any(map(is_running, servers)), 30)
    alone = sharded_study(tmp_path / "alone", {"rows": rows}, {"e": sweep})
    for forked in load_study(study).runs:
        stored = json.loads((forked.folder / "result.json").read_text())
        assert train_here(alone, "e", forked.name)["weights_sha256"] == stored["weights_sha256"]
