"""Write the music that a piano run's settings ask for."""

import argparse

from everyrank.errors import reported
from everyrank.music.generate import generate_for_run
from everyrank.study.loading import load_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file")
    parser.add_argument("experiment", help="a name under experiments:")
    parser.add_argument("run", nargs="?", help="which run of a sweep")
    arguments = parser.parse_args()
    generate_for_run(load_study(arguments.study).run(arguments.experiment, arguments.run))


if __name__ == "__main__":
    with reported():
        main()
