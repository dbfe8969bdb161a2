"""One rank of `everyrank doctor`."""

import sys
from pathlib import Path

from everyrank.workflow.launch.rank import run_as_rank


def main() -> None:
    from everyrank.cli.doctor.on_ranks import work  # Late: it imports torch.

    work(Path(sys.argv[1]), sys.argv[2:])


if __name__ == "__main__":
    run_as_rank(main)
