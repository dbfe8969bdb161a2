"""One rank of `everyrank reproduce --from-step`."""

import sys
from pathlib import Path

from everyrank.cli.reproduce.command import train_again
from everyrank.workflow.launch.rank import run_as_rank


def main() -> None:
    folder, data, target = map(Path, sys.argv[1:4])
    train_again(folder, data, target, from_step=int(sys.argv[4]))


if __name__ == "__main__":
    run_as_rank(main)
