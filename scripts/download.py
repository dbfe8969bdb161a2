"""Fetch a dataset's files into the download cache."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["download", *sys.argv[1:]]))
