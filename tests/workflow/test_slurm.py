"""A real Slurm cluster on loopback, with Snakemake's real executor."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    files_in,
    result_of,
    run,
    sharded_study,
    snakemake,
    snakemake_command,
    train_here,
    wait_until,
    write_documents,
    write_songs,
    write_study,
)

from everyrank import load_study
from everyrank.cli import main

CLUSTER = ROOT / "tests/support/slurm-cluster"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("slurmctld") and os.geteuid() == 0)
        or not find_spec("snakemake_executor_plugin_slurm"),
        reason="needs root, Debian's slurm-wlm and the slurm extra",
    ),
]
SLURM = ["--profile", ROOT / "workflow/profiles/slurm"]
GPU = ["--profile", ROOT / "gpu"]
OPTIONS = ["--slurm-no-account", "--slurm-status-command", "squeue"]
OPTIONS += ["--slurm-init-seconds-before-status-checks", "2"]
ALONE = {"audit": {"world_size": 1, "workers": 0}}
ROWS = {"rows": {"kind": "table", "source": "demo-table", "split": {"train": 1}} | ALONE}
EXPERIMENT = {"task": f"{ROOT}/tests/support/faulty_task.py:Faulty", "dataset": "rows", "steps": 20}
EXPERIMENT |= {"global_batch": 8, "micro_batch": 2}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if Path("/etc/slurm/slurm.conf").exists():
        pytest.skip("another cluster is set up")
    folder = tmp_path_factory.mktemp("slurm")
    try:
        run("bash", CLUSTER, "start", folder)
        yield
    finally:
        for partition in ("main", "spot"):
            run("scancel", f"--partition={partition}", check=False)
        run("bash", CLUSTER, "stop", folder)


@contextmanager
def submitted(study, *arguments, fault=",,"):
    """Start Snakemake, and lend it with a function that gives its output so far."""
    folder = study.files[0].parent
    command = snakemake_command(study.files[0], *arguments, *OPTIONS)
    command[command.index("--cores") + 1] = "1024"
    with (folder / "output").open("w") as output:
        environment = os.environ | {"FAULT": fault}
        job = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        yield job, (folder / "output").read_text
    finally:
        job.kill()
        run("scancel", "--partition=main")


def jobs_of(rule):
    """Return what Slurm itself says of each waiting or running job of a rule."""
    lines = run("scontrol", "--oneliner", "show", "job").stdout.splitlines()
    jobs = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]
    alive = (job for job in jobs if job.get("JobState") in ("PENDING", "RUNNING"))
    return [job for job in alive if job["Comment"].startswith(f"rule_{rule}")]


@pytest.mark.parametrize(
    ("nodes", "ranks", "resources", "expected"),
    [
        (1, 2, {}, {"NumCPUs": "2", "TimeLimit": "04:00:00", "MinMemoryNode": "5700M"}),
        pytest.param(
            2,
            4,
            {"partition": "main", "time_minutes": 17, "memory_mb": 3000},
            {"NumCPUs": "4", "TimeLimit": "00:17:00", "MinMemoryNode": "3000M"},
            marks=pytest.mark.long,
        ),
    ],
    ids=["one node", "two nodes"],
)
def test_a_job_gets_its_cpus_and_memory_and_after_a_cancel_ends_with_the_local_hash(
    cluster, tmp_path, capsys, nodes, ranks, resources, expected
):
    experiment = EXPERIMENT | {"world_size": ranks, "nodes": nodes, "resources": resources}
    web = {"kind": "text", "source": write_documents(tmp_path / "web.jsonl"), "jobs": 2} | ALONE
    datasets = ROWS | ({"web": web} if nodes == 1 else {})
    local, remote = (sharded_study(tmp_path / name, datasets, {"e": experiment}) for name in "ab")
    if "web" in datasets:  # The cluster shards it again, while the run trains.
        shutil.rmtree(remote.layout.data("web").resolve())
    snakemake(remote.files[0], "audit_rows")
    # The pause is in step 15. The retry has only five steps left, so it never comes to it.
    with submitted(remote, "--config", "device=cpu", *SLURM, fault=f"slow,1,{15 * 4 // ranks}") as (
        job,
        output,
    ):
        wait_until(lambda: (remote.run("e").folder / "progress.json").exists() or job.poll(), 400)
        main(["status", str(remote.layout.root)])
        assert re.search(r"e/default +running", capsys.readouterr().out)
        wait_until(lambda: (tmp_path / "b/hanging").exists() or job.poll() is not None, 400)
        assert job.poll() is None, output()
        (running,) = jobs_of("train_e")
        steps = run("scontrol", "--oneliner", "show", "step", running["JobId"]).stdout
        run("scancel", running["JobId"])
        assert job.wait(400) == 0, output()
    assert {key: running[key] for key in expected} == expected
    step_of_ranks = rf"StepId=\d+\.0 .* Nodes={nodes} CPUs={ranks} Tasks={nodes} "
    assert re.search(step_of_ranks, steps), steps
    there = result_of(remote, "e")
    assert (there["nodes"], there["resumed_from_step"]) == (nodes, 15)
    assert there["weights_sha256"] == train_here(local)["weights_sha256"]
    if "web" in datasets:
        assert "join web, part 2-of-2" in remote.layout.log("shard", "web").read_text()
        assert files_in(remote.layout.data("web")) == files_in(local.layout.data("web"))


@pytest.mark.long
def test_a_corpus_is_sharded_and_tokenized_in_several_jobs(cluster, tmp_path):
    web = {"kind": "text", "source": write_documents(tmp_path / "web.jsonl"), "shard_samples": 8}
    llama = {"model_type": "llama", "hidden_size": 16, "num_hidden_layers": 1}
    llama |= {"num_attention_heads": 2, "intermediate_size": 16}
    lm = {"task": "lm", "dataset": "web", "steps": 2, "global_batch": 4, "micro_batch": 2}
    lm["model"] = {"config": llama, "max_seq_len": 32}
    local = sharded_study(tmp_path / "a", {"web": web | ALONE}, {"e": lm})
    remote = load_study(write_study(tmp_path / "b", {"web": web | ALONE | {"jobs": 2}}, {"e": lm}))
    with submitted(remote, *SLURM) as (job, output):
        assert job.wait(600) == 0, output()
    for rule in ("shard_web.part", "tokenize_web.part"):
        assert len(set(re.findall(rf"SLURM jobid (\d+) .*rule_{rule}", output()))) == 2
    assert result_of(remote, "e")["weights_sha256"] == train_here(local)["weights_sha256"]
    tokens = [
        files_in(*study.layout.data("web").glob("tokens/*/train")) for study in (remote, local)
    ]
    assert tokens[0] == tokens[1] != {}


@pytest.mark.parametrize("profiles", [GPU + SLURM, SLURM + GPU], ids=["gpu first", "slurm first"])
def test_gpu_jobs_ask_for_what_they_use_and_start(cluster, tmp_path, profiles):
    """They are held at first, since no card is real; then one is let go, to see it start."""
    datasets = {"songs": {"kind": "midi", "source": write_songs(tmp_path / "songs")} | ALONE}
    piano = {"task": "piano", "dataset": "songs", "model": {"preset": "large"}}
    experiments = {"one": piano, "two": piano | {"world_size": 8, "nodes": 2}}
    study = sharded_study(tmp_path, datasets, experiments)
    snakemake(study.files[0], "audit_songs")
    run("scontrol", "update", "PartitionName=main", "State=DOWN")
    with submitted(study, *profiles, "--retries", 0) as (job, output):
        wait_until(lambda: len(jobs_of("train")) == 2 or job.poll() is not None)
        assert job.poll() is None, output()
        (one,), (two,) = jobs_of("train_one"), jobs_of("train_two")
        run("scancel", one["JobId"])
        run("scontrol", "update", "PartitionName=main", "State=UP")

        def logged():
            log = study.layout.training_log("two", "default")
            return log.read_text() if log else ""

        wait_until(lambda: "torchrun" in logged() or job.poll() is not None)
        (started,) = jobs_of("train_two")
    keys = ("NumNodes", "NumTasks", "NumCPUs", "TresPerNode", "TimeLimit")
    assert [one[key] for key in keys] == ["1-1", "1", "1", "gres:gpu:1", "04:00:00"]
    assert [started[key] for key in keys] == ["2", "2", "8", "gres:gpu:4", "04:00:00"]
    assert 6000 < int(one["MinMemoryNode"][:-1]) < int(two["MinMemoryNode"][:-1]) < 32000
    assert "--nproc-per-node=4" in logged()
    assert json.loads(study.layout.snapshot.read_text())["device"] == "cuda"


def test_a_request_that_no_node_can_meet_names_the_key(cluster, tmp_path):
    experiment = EXPERIMENT | {"resources": {"memory_mb": 90_000}}
    study = sharded_study(tmp_path, ROWS, {"e": experiment})
    snakemake(study.files[0], "audit_rows")
    with submitted(study, *SLURM, "--retries", 0) as (job, output):
        assert job.wait(200) != 0
    assert (
        "asks for 90,000 MB, and the largest node has 70,000. Set resources.memory_mb" in output()
    )


def test_a_preemptible_job_joins_an_elastic_one_which_outlives_it(cluster, tmp_path, monkeypatch):
    own = EXPERIMENT | {"task": f"{ROOT}/tests/support/mortal_task.py:Mortal", "steps": 400}
    local = sharded_study(tmp_path / "local", ROWS, {"e": own})
    study = sharded_study(tmp_path, ROWS, {"e": own | {"elastic": True}})
    snakemake(study.files[0], "audit_rows")
    (tmp_path / "held").touch()
    monkeypatch.setenv("FAULTS", "held,0,loss,1")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")

    def train_until(text):
        """Rank 0 makes a step only for a ticket, so the run cannot end before the test does."""

        def is_logged():
            (tmp_path / "ticket").touch()
            time.sleep(0.5)
            return re.search(text, study.layout.training_log("e", "default").read_text(), re.S)

        wait_until(is_logged, 150)

    with submitted(study, *SLURM) as (job, output):
        wait_until((tmp_path / "wants").exists, 400)
        other_node = "n1" if jobs_of("train_e")[0]["NodeList"] == "n2" else "n2"
        sbatch = ["sbatch", f"--nodelist={other_node}", "--cpus-per-task=8", "--mem=4G"]
        join = f"{sys.executable} -m everyrank join {study.files[0]} e"
        run(*sbatch, "--partition=spot", f"--wrap={join}", cwd=tmp_path)
        train_until(r"joined.*resuming from.*step/s|joined.*s/step")
        run(*sbatch, "--partition=main", "--wrap=sleep 1", cwd=tmp_path)
        train_until(" left")
        (tmp_path / "held").unlink()
        assert job.wait(400) == 0, output()
    assert "JobState=PREEMPTED" in run("scontrol", "show", "job").stdout
    monkeypatch.delenv("FAULTS")
    result = result_of(study, "e")
    assert [restart["ranks"] for restart in result["restarts"]] == [2, 1]
    assert result["weights_sha256"] == train_here(local)["weights_sha256"]
