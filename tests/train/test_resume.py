"""Killed, stuck and starved jobs: they end, say why, and carry on to the same bits."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial

import psutil
import pytest
from helpers import (
    ROOT,
    checks_of,
    flip_byte,
    launch_command,
    result_of,
    run,
    sharded_study,
    snakemake,
    snakemake_command,
    steps_of,
    train_here,
    wait_until,
)

TRAIN = ROOT / "scripts/train.py"
# Two steps an epoch, each of two micro-batches: on two ranks, the nth call of `loss` is step n.
EXPERIMENT = {
    "task": f"{ROOT}/tests/support/faulty_task.py:Faulty",
    "dataset": "rows",
    "world_size": 2,
    "global_batch": 8,
    "micro_batch": 4,
    "steps": 20,
    "checkpoint_every": 3,
    "keep_checkpoints": 2,
}


def new_study(folder, **changes):
    datasets = {"rows": {"kind": "table", "source": "demo-table", "split": {"train": 1}}}
    datasets["rows"]["audit"] = {"world_size": 1, "workers": 0}
    return sharded_study(folder, datasets, {"e": EXPERIMENT | changes})


def command(study, ranks):
    if ranks is None:
        return [sys.executable, TRAIN, study.files[0], "e"]
    return launch_command(ranks, TRAIN, study.files[0], "e")


def train(study, ranks=None, fault=None):
    done = run(
        *command(study, ranks),
        cwd=study.files[0].parent,
        check=not fault,
        env={"FAULT": fault or ",,"},
    )
    is_fatal = bool(fault) and not fault.startswith("freeze")  # A frozen rank is replaced.
    assert bool(done.returncode) == is_fatal, done.stdout
    return done.stdout


def checkpoints(study):
    return sorted(study.run("e").folder.glob("checkpoints/step-*"))


def saved_steps(study):
    return [int(path.name.split("-")[1]) for path in checkpoints(study)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    study = new_study(tmp_path_factory.mktemp("unbroken"))
    train(study)
    return study


def assert_resumed(study, unbroken, step):
    result = result_of(study, "e")
    assert result["resumed_from_step"] == step
    assert result["weights_sha256"] == result_of(unbroken, "e")["weights_sha256"]
    assert steps_of(study, "e") == steps_of(unbroken, "e")
    assert all(check["passed"] for check in result["checks"])
    assert "160 of 160 samples" in checks_of(result)["exactly_once"]["detail"]
    ranks = [json.loads(path.read_text()) for path in study.run("e").folder.glob("rank*.json")]
    assert sum(work["samples"] for rank in ranks for work in rank["epochs"]) == 160


@pytest.fixture
def start():
    """Start a job in a group of its own, let it reach the planted pause, and list its processes."""
    processes = []

    def started(arguments, study, fault):
        folder = study.files[0].parent
        job = psutil.Popen(
            list(map(str, arguments)),
            cwd=folder,
            env=os.environ | {"FAULT": fault},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        processes.append(job)
        wait_until((folder / "hanging").exists)
        processes.extend(job.children(recursive=True))
        return job, job.children(recursive=True)

    yield started
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def step_saved_by_a_kill(study, kill, processes, checkpoint):
    """The ranks notice one by one, so the last may yet save the step after the checkpoint."""
    wait_until(lambda: checkpoint in saved_steps(study))
    kill()
    wait_until(lambda: all(map(is_gone, processes)), 20)
    assert saved_steps(study)[-1] in (checkpoint, checkpoint + 1)
    return saved_steps(study)[-1]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over(tmp_path, unbroken):
    study = new_study(tmp_path)
    train(study, 2, "raise,1,14")
    assert saved_steps(study)[-2:] in ([9, 12], [12, 13])
    before, newest = saved_steps(study)[-2:]
    flip_byte(checkpoints(study)[-1] / "state.safetensors", -1)
    assert f"passing over the damaged checkpoint step-{newest:08}" in train(study, 3)
    assert_resumed(study, unbroken, before)


@pytest.mark.slow
def test_no_rank_outlives_torchrun(tmp_path, unbroken, start):
    study = new_study(tmp_path)
    job, (torchrun, *ranks) = start(command(study, 2), study, "hang,1,8")
    assert len(ranks) == 2
    step = step_saved_by_a_kill(study, torchrun.kill, ranks, checkpoint=6)
    assert job.wait() != 0
    train_here(study)
    assert_resumed(study, unbroken, step)


@pytest.mark.slow
def test_sigterm_saves_a_checkpoint_first(tmp_path, unbroken, start):
    study = new_study(tmp_path)
    job, _ = start(command(study, 2), study, "slow,0,7")
    os.killpg(job.pid, signal.SIGTERM)
    assert "saved step 7" in job.communicate()[0]
    assert job.returncode != 0
    train_here(study)
    assert_resumed(study, unbroken, 7)


@pytest.mark.slow
def test_the_same_command_carries_on_after_snakemakes_group_is_killed(tmp_path, unbroken, start):
    study = new_study(tmp_path)
    path = study.files[0]
    job, children = start(snakemake_command(path), study, "hang,0,11")
    assert "another pipeline is running" in snakemake(path, check=False).stdout, (
        "a live run keeps its lock"
    )
    kill = partial(os.killpg, job.pid, signal.SIGKILL)
    step = step_saved_by_a_kill(study, kill, [job, *children], checkpoint=9)
    snakemake(path)
    assert_resumed(study, unbroken, step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang,1,5", f"rank 1 is stuck at {ROOT}/tests/support/faulty_task.py"),
        pytest.param("freeze,0,5", "rank 0 is stuck", marks=pytest.mark.long),
    ],
    ids=["looping", "stopped"],
)
def test_a_stuck_rank_is_named(tmp_path, fault, message):
    output = train(new_study(tmp_path, stall_timeout=4), 2, fault)
    assert f"no progress for 4 s: {message}" in output
    assert all(line.count("is stuck") <= 1 for line in output.splitlines())


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, unbroken):
    study = new_study(tmp_path)
    assert "Earlier checkpoints are whole" in train(study, 2, "full,0,8")
    assert saved_steps(study) == [3, 6]
    train_here(study)
    assert_resumed(study, unbroken, 6)


@pytest.mark.long
def test_jobs_run_side_by_side_with_port_29500_taken(tmp_path, unbroken):
    studies = [new_study(tmp_path / name) for name in "ab"]
    with ExitStack() as stack:
        taken = stack.enter_context(socket.socket())
        with suppress(OSError):  # Taken by someone else serves as well.
            taken.bind(("127.0.0.1", 29500))
            taken.listen()
        jobs = [stack.enter_context(subprocess.Popen(command(study, 2))) for study in studies]
        assert [job.wait() for job in jobs] == [0, 0]
    for study in studies:
        assert_resumed(study, unbroken, 0)


@pytest.mark.long
def test_a_host_name_that_does_not_resolve(tmp_path, unbroken):
    if not shutil.which("unshare") or run("unshare", "--uts", "true", check=False).returncode:
        pytest.skip("needs the right to make a UTS namespace")
    study = new_study(tmp_path)
    run(
        "unshare",
        "--uts",
        "sh",
        "-c",
        'hostname gone.invalid && exec "$@"',
        "-",
        *command(study, 2),
    )
    assert_resumed(study, unbroken, 0)
