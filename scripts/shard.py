"""Write a dataset's shards and manifests."""

import argparse

from everyrank.errors import reported
from everyrank.sources.build import shard_dataset
from everyrank.study.loading import load_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file")
    parser.add_argument("dataset", help="a name under datasets:")
    arguments = parser.parse_args()
    shard_dataset(load_study(arguments.study), arguments.dataset)


if __name__ == "__main__":
    with reported():
        main()
