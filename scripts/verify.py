"""Exit with status 1 if a check has failed or a run has no result."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.report.study_results import StudyResults
from everyrank.study import store
from everyrank.study.loading import load_started
from everyrank.study.state import StudyState


def main(given: Namespace) -> None:
    # The sources and the code are digested anew, so an edit during the pipeline is noticed.
    state = StudyState(load_started(given.study))
    store.publish(state)

    # Each job has stored its own checks. Those between runs, such as one hash, are made here.
    StudyResults.gather(state.study, state).gate(given.only)


if __name__ == "__main__":
    run_script(__file__, main)
