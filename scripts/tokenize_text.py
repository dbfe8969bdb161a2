"""Tokenize the documents that a run trains on."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["tokenize", *sys.argv[1:]]))
