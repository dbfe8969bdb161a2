"""Count every sample of a dataset, under torchrun or alone."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.study import jobs
from everyrank.study.keys import Keys
from everyrank.study.loading import load_started
from everyrank.study.state import StudyState


def main(given: Namespace) -> None:
    study, name = load_started(given.study), given.dataset
    dataset, state = study.dataset(name), StudyState(study)
    folder = jobs.folder_to_audit(state, name)
    from everyrank.data.audit.job import audit_dataset  # Late: it imports torch.

    # Each rank reads its shards through a DataLoader. Rank 0 compares the counts.
    if found := audit_dataset(dataset, folder):
        record, faults = found
        jobs.store_audit(state, name, record, faults, given.key or Keys(state).audit(name))


if __name__ == "__main__":
    run_script(__file__, main)
