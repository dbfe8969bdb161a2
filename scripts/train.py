"""Train one run. Start it with torchrun or plain Python."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
