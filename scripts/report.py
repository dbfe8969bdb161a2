"""Write the tables and the report from the records that there are."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
