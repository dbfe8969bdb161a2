"""Run a job that follows training."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["follow-up", *sys.argv[1:]]))
