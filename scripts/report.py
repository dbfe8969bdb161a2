"""Write the tables and the report from the records that there are."""

import argparse

from everyrank.checks.evidence import Evidence
from everyrank.errors import reported
from everyrank.report.page import write_report
from everyrank.study.loading import load_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file")
    arguments = parser.parse_args()
    write_report(Evidence.gather(load_study(arguments.study)))


if __name__ == "__main__":
    with reported():
        main()
