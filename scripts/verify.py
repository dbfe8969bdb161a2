"""Exit with status 1 if a check has failed or a run has no result."""

import argparse

from everyrank.checks.evidence import Evidence
from everyrank.errors import reported
from everyrank.study.loading import load_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file")
    parser.add_argument("experiment", nargs="?", help="only this experiment")
    arguments = parser.parse_args()
    Evidence.gather(load_study(arguments.study)).gate(arguments.experiment)


if __name__ == "__main__":
    with reported():
        main()
