"""The GPU profile and leases, with a stand-in for nvidia-smi; and CUDA where there is one."""

import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import launch_command, run, write_idx, write_songs, write_study

from everyrank import load_tables
from everyrank.cli import main
from everyrank.launch.gpus import lease, visible_gpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that gives this machine so many GPUs."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "bin").mkdir()

    def with_gpus(count, first=0):
        lines = "".join(f"echo 'GPU {n}: Card (UUID: GPU-{first + n})'\n" for n in range(count))
        (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\n" + lines)
        (tmp_path / "bin/nvidia-smi").chmod(0o755)

    return with_gpus


@pytest.fixture
def gpu_profile(tmp_path):
    folder = tmp_path / "lab"
    assert main(["init", str(folder)]) == 0
    command = [sys.executable, "-m", "snakemake", "--cores", 8, "--profile", "gpu"]
    return lambda *arguments: run(*command, *arguments, cwd=folder, check=False)


def planned_ranks(done):
    assert done.returncode == 0, done.stdout
    found = re.findall(r"--ranks (\d+) --device cuda .*study.json (\S+) ", done.stdout)
    return {name: int(ranks) for ranks, name in found}


@pytest.mark.parametrize(
    ("given", "expected"), [("3,1", ("3", "1")), ("", ()), ("-1", ()), ("0,9,1", ("0",))]
)
def test_cuda_visible_devices_is_respected(machine, monkeypatch, given, expected):
    machine(4)
    assert visible_gpus.__wrapped__() == ("0", "1", "2", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    assert visible_gpus.__wrapped__() == expected


def test_the_full_study_is_planned_on_the_gpus_that_there_are(machine, gpu_profile):
    machine(3)
    planned = planned_ranks(gpu_profile("-np", "--config", "results=elsewhere"))
    assert planned == {"cnn": 3, "mlp_tp": 2, "piano_tp": 2, "piano": 3, "grpo": 3}


def test_the_gpu_choice_survives_another_study_and_a_dry_run_needs_no_gpu(machine, gpu_profile):
    machine(0)
    done = gpu_profile("-np", "--configfile", "config/own_task.yaml")
    assert planned_ranks(done) == {"autoencoder": 2}


@pytest.mark.parametrize(
    ("gpus", "message"), [(0, "To run on the CPU: snakemake"), (1, "mlp has tensor_parallel: 2")]
)
def test_too_few_gpus_stop_it_before_any_job(machine, gpu_profile, tmp_path, gpus, message):
    machine(gpus)
    done = gpu_profile("--configfile", "config/quickstart.yaml")
    assert done.returncode == 1
    assert message in done.stdout
    assert not (tmp_path / "lab/results/logs").exists()


def test_two_cards_that_a_scheduler_both_numbers_0_are_leased_apart(machine, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("everyrank.launch.gpus.visible_gpus", visible_gpus.__wrapped__)
    monkeypatch.setattr("everyrank.launch.gpus.say", pytest.fail)
    machine(1, first=4)
    with lease(1) as mine:
        machine(1, first=5)
        with lease(1) as theirs:
            assert mine == theirs == ["0"]


def test_jobs_get_different_gpus_and_a_killed_one_frees_its_own(machine, monkeypatch, tmp_path):
    machine(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    script = tmp_path / "hold.py"
    script.write_text(
        "import os, time\nfrom everyrank.launch.rank import run_as_rank\n"
        "run_as_rank(lambda: print('got', os.environ['CUDA_VISIBLE_DEVICES']) or time.sleep(300))"
    )
    jobs = []

    def line_of(job, start):
        return next(line.strip() for line in job.stdout if line.startswith(start))

    def started():
        command = launch_command(1, "--device", "cuda", script)
        jobs.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return jobs[-1]

    try:
        assert [line_of(started(), "got") for _ in range(2)] == ["got 4", "got 5"]
        assert line_of(started(), "waiting") == "waiting for 1 free GPUs"
        jobs[1].kill()
        assert line_of(jobs[2], "got") == "got 5"
    finally:
        for job in jobs:
            job.kill()
            job.communicate()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_runs_pass_their_checks_and_repeat_their_bits(gpu_profile, tmp_path):
    write_idx(tmp_path / "images")
    datasets = {
        "images": {"kind": "images", "source": tmp_path / "images"},
        "songs": {"kind": "midi", "source": write_songs(tmp_path / "songs")},
    }
    sweep = {"world_size": [1, 2], "strategy": ["exact", "ddp", "fsdp"]}
    common = {"precision": "auto", "micro_batch": 2, "global_batch": 8, "steps": 5, "sweep": sweep}
    experiments = {
        "cnn": {"task": "cnn", "dataset": "images"} | common,
        "piano": {"task": "piano", "dataset": "songs"} | common,
    }
    done = gpu_profile("--configfile", write_study(tmp_path, datasets, experiments))
    assert done.returncode == 0, done.stdout
    tables = load_tables(tmp_path / "results")
    assert set(tables["runs"]["device"]) == {"cuda"}
    assert tables["checks"].query("check == 'same_bits'")["passed"].tolist() == [True, True]
