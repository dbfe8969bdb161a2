"""One torchrun on each node of a Slurm job."""

import os
import re
import shutil
import socket
import subprocess


def _describe(kind: str, name: str) -> str:
    command = ["scontrol", "show", kind, name]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def first_node_address() -> str:
    """Return this node's address as Slurm knows it. A batch script runs on the job's first node."""
    found = re.search(r"NodeAddr=(\S+)", _describe("node", os.environ["SLURMD_NODENAME"]))
    return found[1] if found else socket.getfqdn()


def _cpus_per_task() -> str:
    """Snakemake's executor removes SLURM_CPUS_PER_TASK, and srun would then give a task one CPU."""
    found = re.search(r"CPUs/Task=(\d+)", _describe("job", os.environ["SLURM_JOB_ID"]))
    return found[1] if found else "1"


def on_each_node(nodes: int) -> list[str]:
    sizes = [f"--nodes={nodes}", f"--ntasks={nodes}", f"--cpus-per-task={_cpus_per_task()}"]
    return ["srun", *sizes, "--ntasks-per-node=1", "--kill-on-bad-exit", "--export=ALL"]


def largest_node_mb() -> int | None:
    """Return None where there is no Slurm to ask."""
    if shutil.which("sinfo") is None:
        return None
    done = subprocess.run(["sinfo", "--Node", "--noheader", "--format=%m"], capture_output=True)
    return max(map(int, done.stdout.split()), default=None)
