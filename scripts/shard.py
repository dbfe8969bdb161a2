"""Write a dataset's shards and manifests."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.data.sources.parts import Part
from everyrank.study import jobs
from everyrank.study.loading import load_started
from everyrank.study.state import StudyState
from everyrank.utils.progress import echo


def main(given: Namespace) -> None:
    study, name = load_started(given.study), given.dataset
    if not jobs.has_shards_to_write(study, name):
        return
    state = StudyState(study)  # It digests the source and the settings into the folder's key.

    # Several jobs may each read a part of a large source, for a last one to join.
    if given.part:
        jobs.read_part(state, name, Part.parse(given.part), given.cores)
        return

    with jobs.sharding_lock(state, name):
        if given.force or state.shards_changed(name):
            jobs.write_shards(state, name, given.cores)  # Read, split, and write to the store.
        else:
            echo(f"{name}: is already sharded")
        jobs.show_shards(state, name, given.key)  # As results/data/NAME.


if __name__ == "__main__":
    run_script(__file__, main)
