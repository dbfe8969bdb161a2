"""Count every sample of a dataset. Start it with torchrun or plain Python."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["audit", *sys.argv[1:]]))
