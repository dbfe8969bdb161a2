"""Write a dataset's shards and manifests."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["shard", *sys.argv[1:]]))
