"""One rank of `everyrank reproduce`, `diff` or `trace`."""

import sys

from everyrank.cli.reproduce.second_run import SecondRun, train_on_this_rank
from everyrank.workflow.launch.rank import run_as_rank

if __name__ == "__main__":
    run_as_rank(lambda: train_on_this_rank(SecondRun.from_text(sys.argv[1])))
