"""Run a script under torchrun, with its output on the terminal and in a log."""

import argparse
from pathlib import Path

from everyrank.utils.errors import reported
from everyrank.workflow.launch.launcher import launch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--nodes", type=int, default=1, help="within a Slurm job")
    parser.add_argument("--log", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    arguments = parser.parse_args()
    raise SystemExit(launch(**vars(arguments)))


if __name__ == "__main__":
    with reported():
        main()
