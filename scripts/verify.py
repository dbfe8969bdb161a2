"""Exit with status 1 if a check has failed or a run has no result."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["verify", *sys.argv[1:]]))
