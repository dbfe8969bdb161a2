"""One torchrun on each node of a Slurm job."""

import os
import re
import socket
import subprocess


def first_node_address() -> str:
    """Return this node's address as Slurm knows it. A batch script runs on the job's first node."""
    command = ["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]]
    description = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(r"NodeAddr=(\S+)", description)
    return found[1] if found else socket.getfqdn()


def rendezvous(nodes: int, address: str) -> list[str]:
    """Return torchrun's arguments for meeting at a port that is free on this node."""
    with socket.socket() as probe:
        probe.bind((address, 0))
        port = probe.getsockname()[1]
    return [f"--nnodes={nodes}", f"--master-addr={address}", f"--master-port={port}"]


def on_each_node(nodes: int) -> list[str]:
    cpus = os.environ.get("SLURM_CPUS_PER_TASK", "1")
    sizes = [f"--nodes={nodes}", f"--ntasks={nodes}", f"--cpus-per-task={cpus}"]
    return ["srun", *sizes, "--ntasks-per-node=1", "--kill-on-bad-exit", "--export=ALL"]
