"""Run a torchrun command on leased GPUs and a free port, with its output in a log too.

If a rank dies, all start again. One rank starts without torchrun's agent, which would take seconds.
"""

import argparse
from pathlib import Path

from everyrank.utils.errors import reported
from everyrank.workflow.launch.launcher import launch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--elastic", type=Path, metavar="RUN_DIR", help="let other machines join")
    torchrun = parser.add_subparsers(required=True).add_parser("torchrun")
    torchrun.add_argument("--nnodes", type=int, default=1, help="within a Slurm job")
    torchrun.add_argument("--nproc-per-node", type=int, required=True)
    torchrun.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    given = parser.parse_args()
    ranks = given.nnodes * given.nproc_per_node
    place = (given.device, given.nnodes, given.log)
    raise SystemExit(launch(given.command, ranks, *place, elastic=given.elastic))


if __name__ == "__main__":
    with reported():
        main()
