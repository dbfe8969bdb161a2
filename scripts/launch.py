"""Run a torchrun command on leased GPUs and a free port, with its output in a log too.

One rank starts without torchrun's agent, which would take seconds.
"""

import argparse
from pathlib import Path

from everyrank.utils.errors import reported
from everyrank.workflow.launch.launcher import launch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--log", type=Path)
    torchrun = parser.add_subparsers(required=True).add_parser("torchrun")
    torchrun.add_argument("--nnodes", type=int, default=1, help="within a Slurm job")
    torchrun.add_argument("--nproc-per-node", type=int, required=True)
    torchrun.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    given = parser.parse_args()
    ranks = given.nnodes * given.nproc_per_node
    raise SystemExit(launch(given.command, ranks, given.device, given.nnodes, given.log))


if __name__ == "__main__":
    with reported():
        main()
