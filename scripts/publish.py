"""Show a study's stored work under the usual paths of its results folder."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.study import store
from everyrank.study.loading import load_started
from everyrank.study.state import StudyState


def main(given: Namespace) -> None:
    # Each job shows what it has made. This is for an undone change, or after another study.
    store.publish(StudyState(load_started(given.study)))


if __name__ == "__main__":
    run_script(__file__, main)
