"""Two nodes of a real Slurm cluster on loopback."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    SHARED,
    result_of,
    run,
    snakemake,
    snakemake_command,
    wait_until,
    write_study,
)

from everyrank import load_study

CLUSTER = SHARED.parent / "slurm-cluster"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (CLUSTER.exists() and shutil.which("slurmctld") and os.geteuid() == 0)
        or not find_spec("snakemake_executor_plugin_slurm"),
        reason="needs root, Debian's slurm-wlm, the slurm extra and ../shared/slurm-cluster",
    ),
    pytest.mark.skipif(Path("/etc/slurm/slurm.conf").exists(), reason="another cluster is set up"),
]
PROFILE = ["--profile", ROOT / "workflow/profiles/slurm", "--slurm-no-account"]
PROFILE += ["--slurm-status-command", "squeue", "--slurm-init-seconds-before-status-checks", "2"]


@pytest.fixture
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    try:
        run("bash", CLUSTER, "start", folder)
        yield
    finally:
        run("scancel", "--partition=main", check=False)
        run("bash", CLUSTER, "stop", folder)


def test_a_two_node_run_that_is_cancelled_ends_with_the_local_hash(cluster, tmp_path):
    datasets = {"rows": {"kind": "table", "source": "demo-table", "split": {"train": 1}}}
    experiment = {"task": f"{ROOT}/tests/faulty_task.py:Faulty", "dataset": "rows", "steps": 20}
    experiment |= {"world_size": 2, "nodes": 2, "global_batch": 8, "micro_batch": 4}
    experiment["resources"] = {"partition": "main", "time_minutes": 17, "memory_mb": 1500}
    local, remote = (write_study(tmp_path / n, datasets, {"e": experiment}) for n in ("a", "b"))
    snakemake(local)

    with (tmp_path / "output").open("w") as output:
        # The retry has only four steps left, so it never reaches the pause.
        job = subprocess.Popen(
            snakemake_command(remote, *PROFILE),
            cwd=remote.parent,
            env=os.environ | {"FAULT": "slow,1,15"},
            stdout=output,
            stderr=output,
        )
        try:
            wait_until(lambda: (remote.parent / "hanging").exists() or job.poll() is not None, 400)
            running = run("squeue", "--noheader", "--format=%i %D %P %l %m").stdout.split()
            assert running[1:] == ["2", "main", "17:00", "1500M"], Path(output.name).read_text()
            run("scancel", running[0])
            assert job.wait(400) == 0, Path(output.name).read_text()
        finally:
            job.kill()
    here, there = (result_of(load_study(study), "e") for study in (local, remote))
    assert (here["nodes"], there["nodes"]) == (1, 2)
    assert there["resumed_from_step"] == 15
    assert here["weights_sha256"] == there["weights_sha256"]
