"""The GPU profile, placement and leases, with a stand-in for nvidia-smi."""

import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, launch_command, run, write_study

from everyrank import load_study
from everyrank.cli import main
from everyrank.study.jobs import shard_dataset
from everyrank.study.state import StudyState
from everyrank.utils.errors import StudyError
from everyrank.workflow.launch import cuda_check
from everyrank.workflow.launch.gpus import environment_for, lease, most_for_one_job, visible_gpus
from everyrank.workflow.model_size import footprint_of
from everyrank.workflow.placement import Placement


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that gives this machine so many GPUs."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "bin").mkdir()

    def with_gpus(count, first=0, more=()):
        listing = [f"GPU {n}: Card (UUID: GPU-{first + n})" for n in range(count)]
        lines = "".join(f"echo '{line}'\n" for line in (*listing, *more))
        (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\n" + lines)
        (tmp_path / "bin/nvidia-smi").chmod(0o755)

    return with_gpus


@pytest.fixture
def gpu_profile(tmp_path):
    folder = tmp_path / "lab"
    assert main(["init", str(folder)]) == 0
    command = [sys.executable, "-m", "snakemake", "--cores", 8]

    def snakemake(*arguments, profiles=("gpu",)):
        given = [word for name in profiles for word in ("--profile", name)]
        return run(*command, *given, *arguments, cwd=folder, check=False)

    return snakemake


def planned_ranks(done):
    assert done.returncode == 0, done.stdout
    found = re.findall(r"--device cuda .* --nproc-per-node (\d+) .*study.json (\S+) ", done.stdout)
    return {name: int(ranks) for ranks, name in found}


@pytest.mark.parametrize(
    ("given", "expected"), [("3,1", ("3", "1")), ("", ()), ("-1", ()), ("0,9,1", ("0",))]
)
def test_cuda_visible_devices_is_respected(machine, monkeypatch, given, expected):
    machine(4)
    assert visible_gpus.__wrapped__() == ("0", "1", "2", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    assert visible_gpus.__wrapped__() == expected


def test_the_full_study_is_planned_on_one_gpu(machine, gpu_profile):
    machine(1)
    planned = planned_ranks(gpu_profile("-np", "--config", "results=elsewhere"))
    assert planned == {"mlp_tp": 2, "piano_tp": 2} | dict.fromkeys(
        ("cnn", "mlp_one_rank", "piano", "grpo", "duet"), 1
    )


@pytest.fixture
def ranks_of(monkeypatch):
    monkeypatch.setattr("everyrank.workflow.launch.gpus.visible_gpus", visible_gpus.__wrapped__)

    def ranks(file, **experiments):
        overrides = {"device": "cuda", "experiments": experiments}
        runs = load_study(ROOT / "config" / file, overrides=overrides).runs
        return [Placement(8, on_cluster=False).ranks(run) for run in runs]

    return ranks


@pytest.mark.parametrize(
    ("gpus", "ranks"), [(3, [3, 2, 1, 2, 3, 3, 3]), (8, [4, 2, 1, 2, 8, 8, 8])]
)
def test_the_full_study_takes_the_gpus_that_there_are(machine, ranks_of, gpus, ranks):
    machine(gpus)
    assert ranks_of("study.yaml") == ranks


def test_a_sweep_over_world_size_shares_a_card_and_others_do_on_request(machine, ranks_of):
    machine(1)
    on_gpu = {"portable": False, "device": "cuda"}
    assert ranks_of("quickstart.yaml", cnn=on_gpu) == [1, 2, 2, 1, 1]
    changed = {"cnn": on_gpu | {"share_gpus": False}, "piano": {"share_gpus": True}}
    assert ranks_of("quickstart.yaml", **changed) == [1, 1, 2, 1, 2]


def test_a_divided_card_is_leased_by_its_instances(machine, ranks_of):
    machine(1, more=[f"  MIG 3g.40gb     Device  {n}: (UUID: MIG-{n})" for n in range(2)])
    assert (visible_gpus.__wrapped__(), most_for_one_job()) == (("MIG-0", "MIG-1"), 1)
    assert ranks_of("study.yaml") == [1, 2, 1, 2, 1, 1, 1]


def test_numbers_mean_the_same_cards_to_cuda_as_to_nvidia_smi(machine, monkeypatch):
    assert environment_for(["1"]) == {
        "CUDA_VISIBLE_DEVICES": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    machine(1, more=["GPU 1: Faster card (UUID: GPU-1)"])
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(StudyError, match="list the UUIDs"):
        visible_gpus.__wrapped__()


@pytest.mark.parametrize(
    ("capability", "supported"),
    [
        ((7, 0), False),
        ((7, 5), True),
        ((8, 9), True),
        ((9, 0), True),
        ((11, 0), False),
        ((13, 0), True),
    ],
)
def test_a_card_that_torch_has_no_kernels_for_is_named(monkeypatch, capability, supported):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "Old card"}
    answers["get_device_capability"] = capability
    answers["get_arch_list"] = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert "no kernels for the Old card" in (cuda_check.problem() or "") or supported
    assert (cuda_check.problem() is None) == supported


@pytest.mark.parametrize("gpu_first", [True, False])
@pytest.mark.slow
def test_the_gpu_choice_survives_a_profile_with_its_own_defaults(
    machine, gpu_profile, tmp_path, gpu_first
):
    machine(1)
    (tmp_path / "lab/mine").mkdir()
    (tmp_path / "lab/mine/config.yaml").write_text("default-resources: {runtime: 30}")
    profiles = ["gpu", "mine"] if gpu_first else ["mine", "gpu"]
    assert "grpo" in planned_ranks(gpu_profile("-np", profiles=profiles))


def test_the_gpu_choice_survives_another_study_and_a_dry_run_needs_no_gpu(machine, gpu_profile):
    machine(0)
    done = gpu_profile("-np", "--configfile", "config/own_task.yaml")
    assert planned_ranks(done) == {"autoencoder": 2}


@pytest.mark.parametrize(
    ("gpus", "message"),
    [(0, "To run on the CPU: snakemake"), (1, "cannot use this machine's driver")],
)
@pytest.mark.slow
def test_no_usable_gpu_stops_it_before_any_job(machine, gpu_profile, tmp_path, gpus, message):
    if gpus and torch.cuda.is_available():
        pytest.skip("this machine's driver works")
    machine(gpus)
    done = gpu_profile("--configfile", "config/quickstart.yaml")
    assert done.returncode == 1
    assert message in done.stdout
    assert not (tmp_path / "lab/results/logs").exists()


def test_two_cards_that_a_scheduler_both_numbers_0_are_leased_apart(machine, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("everyrank.workflow.launch.gpus.visible_gpus", visible_gpus.__wrapped__)
    monkeypatch.setattr("everyrank.workflow.launch.gpus.echo", pytest.fail)
    machine(1, first=4)
    with lease(1) as mine:
        machine(1, first=5)
        with lease(1) as theirs:
            assert mine == theirs == ["0"]


@pytest.mark.slow
def test_jobs_get_different_gpus_and_a_killed_one_frees_its_own(machine, monkeypatch, tmp_path):
    machine(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    script = tmp_path / "hold.py"
    script.write_text(
        "import os, time\nfrom everyrank.workflow.launch.rank import run_as_rank\n"
        "run_as_rank(lambda: print('got', os.environ['CUDA_VISIBLE_DEVICES']) or time.sleep(300))"
    )
    jobs = []

    def line_of(job, start):
        return next(line.strip() for line in job.stdout if line.startswith(start))

    def started():
        command = launch_command(1, script)
        command[2:2] = ["--device", "cuda"]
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


@pytest.mark.slow
def test_the_doctor_fails_on_a_driver_that_torch_cannot_use(machine):
    if torch.cuda.is_available():
        pytest.skip("this machine's driver works")
    machine(1)
    done = run(sys.executable, "-m", "everyrank", "doctor", check=False)
    assert (done.returncode, done.stdout.split(":")[0]) == (1, "FAILED     GPUs and driver")


def test_a_models_weights_are_counted_once_its_data_is_sharded(tmp_path):
    experiment = {"task": "mlp", "dataset": "rows", "world_size": 2, "model": {"hidden": 1000}}
    path = write_study(
        tmp_path, {"rows": {"kind": "table", "source": "demo-table"}}, {"e": experiment}
    )
    study = load_study(path)
    assert footprint_of(StudyState(study), study.run("e"), path).million_weights == 50
    shard_dataset(study, "rows")
    counted = footprint_of(StudyState(study), study.run("e"), path)
    assert counted.million_weights == (16 * 1000 + 1000 + 1000 + 1) / 1e6
    assert Placement(None, True).resources(study.run("e"), counted)["mem_mb"] < 8000
