"""Train one run. Start it with torchrun or plain Python."""

import argparse

from everyrank.launch.rank import run_as_rank
from everyrank.study.loading import load_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file")
    parser.add_argument("experiment", help="a name under experiments:")
    parser.add_argument("run", nargs="?", help="which run of a sweep")
    arguments = parser.parse_args()
    study = load_study(arguments.study)
    run = study.run(arguments.experiment, arguments.run)
    from everyrank.training.job import Job, train  # Late: it imports torch.

    train(Job.from_study(study, run))


if __name__ == "__main__":
    run_as_rank(main)
