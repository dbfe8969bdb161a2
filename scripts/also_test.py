"""Score a finished run on the datasets of its also_test_on."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["also-test", *sys.argv[1:]]))
