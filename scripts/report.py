"""Write the tables and the report from the records that there are."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.report.page import write_report
from everyrank.report.started import named_study
from everyrank.report.study_results import StudyResults
from everyrank.study import store
from everyrank.study.state import StudyState
from everyrank.utils.progress import echo


def main(given: Namespace) -> None:
    with named_study(given.target) as study:
        state = StudyState(study)
        state.refuse_earlier_release()
        store.publish(state)

        # Records that were made from other settings, data or code are left out.
        results = StudyResults.gather(study, state)
        write_report(results)
        echo(f"Report: {study.layout.report.absolute()}")


if __name__ == "__main__":
    run_script(__file__, main)
