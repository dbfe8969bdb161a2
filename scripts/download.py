"""Fetch a dataset's files into the download cache."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.data.sources.downloads import fetch
from everyrank.study.loading import load_started


def main(given: Namespace) -> None:
    dataset = load_started(given.study).dataset(given.dataset)
    fetch(dataset)  # It resumes a broken download, and compares the checksums.


if __name__ == "__main__":
    run_script(__file__, main)
