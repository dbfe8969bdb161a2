"""Fetch a dataset's files into the download cache."""

import argparse

from everyrank.errors import reported
from everyrank.sources.downloads import fetch
from everyrank.study.loading import load_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file")
    parser.add_argument("dataset", help="a name under datasets:")
    arguments = parser.parse_args()
    fetch(load_study(arguments.study).dataset(arguments.dataset))


if __name__ == "__main__":
    with reported():
        main()
