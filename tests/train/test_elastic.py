"""Ranks that die, join or miscalculate, under the real launcher."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from helpers import (
    ROOT,
    checks_of,
    launch_command,
    on_ranks,
    result_of,
    run,
    sharded_study,
    snakemake_command,
    steps_of,
    train_here,
    wait_until,
)

from everyrank import load_tables

pytestmark = pytest.mark.slow

TASKS = ROOT / "tests/support/mortal_task.py"
ROWS = {"kind": "table", "source": "demo-table", "audit": {"world_size": 1, "workers": 0}}
ROWS |= {"split": {"train": 0.75, "validation": 0.125, "test": 0.125}}
EXPERIMENT = {"task": f"{TASKS}:Mortal", "dataset": "rows", "steps": 30, "keep_best": True}
EXPERIMENT |= {"global_batch": 6, "micro_batch": 2, "ema": 0.5, "checkpoint_every": 10}
ON_LOOPBACK = {"MASTER_ADDR": "127.0.0.1"}


def new_study(folder, **changes):
    """`unbroken` is the same run, to be trained in the test's own process."""
    own = EXPERIMENT | changes
    unbroken = own | {"world_size": 1, "shard_weights": False, "elastic": False}
    return sharded_study(folder, {"rows": ROWS}, {"e": own, "unbroken": unbroken})


def train(study, ranks, *faults, check=True, arguments=()):
    folder = study.files[0].parent
    command = launch_command(ranks, ROOT / "scripts/train.py", study.files[0], "e", *arguments)
    return run(*command, cwd=folder, env={"FAULTS": " ".join(faults)}, check=check)


def assert_unbroken(study):
    found, expected = result_of(study, "e"), train_here(study, "unbroken")
    assert found["files"] == expected["files"] | {
        "trained_on.npz": found["files"]["trained_on.npz"]
    }
    assert steps_of(study, "e") == steps_of(study, "unbroken")
    assert (found["ledger"], found["evaluations"]) == (expected["ledger"], expected["evaluations"])
    assert all(check["passed"] for check in found["checks"])
    ranks = [json.loads(path.read_text()) for path in study.run("e").folder.glob("rank*.json")]
    samples = sum(work["samples"] for rank in ranks for work in rank["epochs"])
    assert samples == sum(step["rows"] for step in steps_of(study, "e"))
    return found


def test_survivors_save_the_last_whole_step_and_the_job_goes_on(tmp_path):
    study = new_study(tmp_path, world_size=3)
    faults = ["kill,1,loss,5", "kill,0,loss,14", "kill,0,evaluate,18", "kill,2,update,23"]
    output = train(study, 3, *faults, arguments=["--force"]).stdout
    restarts = assert_unbroken(study)["restarts"]
    assert [(r["cause"], r["step"], r["ranks"]) for r in restarts] == [
        (f"rank {rank} was killed by SIGKILL", step, 3)
        for rank, step in ((1, 4), (0, 13), (0, 18), (2, 23))
    ]
    assert "error" not in output


def test_a_step_of_several_phases_goes_on_with_the_next_phase(tmp_path):
    study = new_study(tmp_path, task=f"{TASKS}:MortalInPhases", world_size=2)
    train(study, 2, "kill,0,second,7")
    assert [restart["step"] for restart in assert_unbroken(study)["restarts"]] == [6]


def test_a_survivor_that_is_busy_or_blocked_saves_from_its_watchdog(tmp_path):
    study = new_study(tmp_path, world_size=2)
    train(study, 2, "hang,0,loss,6", "kill,1,loss,6")
    assert [restart["step"] for restart in assert_unbroken(study)["restarts"]] == [5]


@pytest.mark.parametrize(("ranks", "changes"), [(1, {}), (2, {"shard_weights": True})])
def test_without_a_whole_survivor_it_goes_on_from_the_last_checkpoint(tmp_path, ranks, changes):
    study = new_study(tmp_path, world_size=ranks, **changes)
    train(study, ranks, "kill,0,loss,17")
    assert [restart["step"] for restart in assert_unbroken(study)["restarts"]] == [10]


def test_an_error_of_the_task_is_not_retried_and_deaths_without_progress_end(tmp_path):
    study = new_study(tmp_path, world_size=2)
    done = train(study, 2, "raise,1,loss,3", check=False)
    assert done.returncode == 1
    assert done.stdout.count("ValueError: the model's own complaint") == 1
    assert "start again" not in done.stdout
    for ranks in (1, 2):
        done = train(study, ranks, "always,0,loss,3", check=False)
        assert done.returncode
        assert "killed by SIGKILL, and 3 starts in a row have not got past step 2" in done.stdout


def test_a_restart_refuses_code_that_has_changed_since_the_job_began(tmp_path):
    (tmp_path / "task.py").write_text(TASKS.read_text())
    study = new_study(tmp_path, task=f"{tmp_path}/task.py:Mortal")
    done = train(study, 1, "edit,0,loss,12", "kill,0,loss,13", check=False)
    assert "its code or data has changed since the job began" in done.stdout


def test_a_rank_that_computes_wrongly_is_named_and_the_run_resumes_before_it(tmp_path):
    sizes = {"cross_check_every": 8, "checkpoint_every": 2, "keep_checkpoints": 1}
    study = new_study(tmp_path, world_size=3, checkpoint_store=str(tmp_path / "copies"), **sizes)
    output = train(study, 3, "copied,0,loss,9", "off,2,loss,11", check=False).stdout
    assert re.search(r"step 16 failed the check cross_check: rank 2 on \S+, cpu computed", output)
    assert re.search(r"resumes from \S+step-00000008-\w+, the last checkpoint that was", output)
    assert max(path.name[5:13] for path in tmp_path.glob("copies/e/default/*")) == "00000008"
    output = train(study, 2, "off,0,loss,1", check=False).stdout
    assert re.search(r"rank 0 on .* and rank 1 on .* no third rank can decide", output)
    on_ranks(2, study, "e")
    result = assert_unbroken(study)
    assert result["resumed_from_step"] == 8
    assert "in 4 of the steps" in checks_of(result)["cross_check"]["detail"]


def test_a_run_that_stops_early_is_cross_checked_too(tmp_path):
    study = new_study(tmp_path, world_size=2, early_stopping={"patience": 2, "min_delta": 9})
    output = train(study, 2, "off,1,loss,3", check=False).stdout
    assert "step 6 failed the check cross_check" in output


def test_a_new_machine_that_computes_wrongly_leaves_the_checked_copy_in_the_store(tmp_path):
    sizes = {"cross_check_every": 8, "checkpoint_every": 2, "keep_checkpoints": 1}
    study = new_study(tmp_path, world_size=2, checkpoint_store=str(tmp_path / "copies"), **sizes)
    train(study, 2, "copied,0,loss,9", "copied,0,loss,11", "raise,0,loss,12", check=False)
    shutil.rmtree(study.run("e").folder)
    output = train(study, 2, "off,1,loss,1", check=False).stdout
    assert "resumes from the store's last checked copy" in output
    assert train_here(study)["resumed_from_step"] == 8
    assert (
        result_of(study, "e")["weights_sha256"] == train_here(study, "unbroken")["weights_sha256"]
    )


def test_a_task_that_samples_and_has_phases_passes_the_cross_check(tmp_path):
    study = new_study(tmp_path, task=f"{TASKS}:SamplesInPhases", world_size=2, steps=3)
    train(study, 2)
    assert checks_of(assert_unbroken(study))["cross_check"]["passed"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_rank_gets_fewer_micro_batches(tmp_path, workers):
    study = new_study(tmp_path, world_size=2, global_batch=12, workers=workers, steps=60)
    train(study, 2, "slow,1,loss,1")
    assert_unbroken(study)
    fast, slow = (
        sum(work["samples"] for work in json.loads(path.read_text())["epochs"])
        for path in sorted(study.run("e").folder.glob("rank*.json"))
    )
    assert fast > 1.25 * slow, "even shares would be exactly equal"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(name, *command, faults=""):
        with (tmp_path / name).open("w") as log:
            options = {"cwd": tmp_path, "stdout": log, "stderr": log, "start_new_session": True}
            variables = os.environ | ON_LOOPBACK | {"FAULTS": faults}
            started.append(psutil.Popen(list(map(str, command)), env=variables, **options))
        return started[-1]

    yield start
    for job in started:
        with suppress(psutil.NoSuchProcess):
            job.kill()


def test_machines_join_and_leave_and_unfit_ones_are_refused(tmp_path, start):
    (tmp_path / "task.py").write_text(TASKS.read_text())
    study = new_study(tmp_path, task=f"{tmp_path}/task.py:Mortal", elastic=True)
    path, held = study.files[0], tmp_path / "held"
    join = [sys.executable, "-m", "everyrank", "join", path, "e"]

    def refusal(*arguments, **variables):
        done = run(*join[:4], *arguments, "e", cwd=tmp_path, check=False, env=variables)
        assert done.returncode == 1
        return done.stdout

    def let_in():
        """Rank 0 makes a step only for a ticket, so the run cannot end before the test does."""
        wait_until(lambda: list(tmp_path.glob("temporary/everyrank-job-*/stop")))
        joined = said().count(" joined")
        (tmp_path / "ticket").touch()
        wait_until(lambda: said().count(" joined") > joined)

    assert "no elastic job is training here" in refusal(path)
    held.touch()
    (tmp_path / "temporary").mkdir()
    pipeline = ["env", f"TMPDIR={tmp_path}/temporary", *snakemake_command(path)]
    job, said = start("job", *pipeline, faults="held,0,loss,1"), (tmp_path / "job").read_text
    wait_until((tmp_path / "wants").exists)

    document = json.loads(path.read_text())
    document["datasets"]["rows"]["split"]["seed"] = 5
    (tmp_path / "other.yaml").write_text(json.dumps(document))
    assert "other data" in refusal(tmp_path / "other.yaml")
    (tmp_path / "task.py").write_text(TASKS.read_text() + "\nEDITED = 1\n")
    assert "other code:\n  - task.py" in refusal(path)
    (tmp_path / "task.py").write_text(TASKS.read_text())
    assert "other libraries:\n  - instructions" in refusal(path, ATEN_CPU_CAPABILITY="default")
    assert "other bits:\n  - loss" in refusal(path, FAULTS="off,0,loss,1")

    first = start("first", *join, "--ranks", 2)
    let_in()
    (tmp_path / "ticket").touch()
    wait_until(lambda: (tmp_path / "wants").read_text() == "3")
    for process in [first, *first.children(recursive=True)]:
        process.send_signal(signal.SIGKILL)
    (tmp_path / "wants").unlink()
    wait_until(lambda: " left" in said() and (tmp_path / "wants").exists())
    second = start("second", *join)
    let_in()
    held.unlink()
    assert job.wait(200) == 0, said()
    assert second.wait(60) == 0, (tmp_path / "second").read_text()
    causes = [re.sub(r" on \S+", "", r["cause"]) for r in assert_unbroken(study)["restarts"]]
    assert causes == ["2 ranks joined", "2 ranks left", "1 rank joined"]
    assert load_tables(study.layout.root)["runs"]["restarts"].max() == 3
    assert "Ranks that came and went" in study.layout.report.read_text()


def test_a_joiner_that_cannot_reach_the_others_says_why_and_leaves(tmp_path, start):
    (tmp_path / "task.py").write_text(TASKS.read_text())
    study = new_study(tmp_path, task=f"{tmp_path}/task.py:Mortal", elastic=True)
    path, held = study.files[0], tmp_path / "held"
    held.touch()
    (tmp_path / "temporary").mkdir()
    pipeline = ["env", f"TMPDIR={tmp_path}/temporary", *snakemake_command(path)]
    job = start("job", *pipeline, faults="held,0,loss,1")
    wait_until((tmp_path / "wants").exists)
    join = [sys.executable, "-m", "everyrank", "join", path, "e"]
    joiner = start("joiner", *join, faults="cut_off,1,loss,1")
    wait_until(lambda: list(tmp_path.glob("temporary/everyrank-job-*/stop")))
    held.unlink()
    assert joiner.wait(200)
    said = (tmp_path / "joiner").read_text()
    assert "no route to the leader" in said
    assert "3 starts in a row have not got past" in said
    assert job.wait(200) == 0
    assert_unbroken(study)


def test_a_short_soak():
    script = [sys.executable, ROOT / "benchmarks/soak.py", "--events", 4, "--tasks", "cnn"]
    done = subprocess.run(list(map(str, script)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
