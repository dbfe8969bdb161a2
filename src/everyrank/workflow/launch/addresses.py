"""Where the machines of a job meet."""

import os
import socket

from everyrank.workflow.launch import slurm

LOOPBACK = "127.0.0.1"


def reachable_address() -> str:
    """Return the address at which other machines reach this one."""
    if given := os.environ.get("MASTER_ADDR"):
        return given
    return slurm.first_node_address() if "SLURMD_NODENAME" in os.environ else socket.getfqdn()


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])
