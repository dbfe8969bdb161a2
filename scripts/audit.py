"""Count every sample of a dataset. Start it with torchrun or plain Python."""

import argparse

from everyrank.launch.rank import run_as_rank
from everyrank.study.loading import load_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file")
    parser.add_argument("dataset", help="a name under datasets:")
    arguments = parser.parse_args()
    study = load_study(arguments.study)
    from everyrank.checks.audit import audit  # Late: it imports torch.

    audit(study, arguments.dataset)


if __name__ == "__main__":
    run_as_rank(main)
