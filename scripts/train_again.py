"""One rank of `everyrank reproduce`."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-again", *sys.argv[1:]]))
