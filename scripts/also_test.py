"""Score a finished run on the datasets of its also_test_on."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.study import store
from everyrank.study.loading import load_started
from everyrank.study.state import StudyState


def main(given: Namespace) -> None:
    study = load_started(given.study)
    run = study.run(given.experiment, given.run)

    # The weights are loaded from the run's folder, which may show another result until now.
    store.publish_run(StudyState(study), run)
    from everyrank.inference.scoring import also_test  # Late: it imports torch.

    # Read each source as the run read its own, score it, and write also_tested/DATASET.json.
    also_test(study, run, given.dataset)


if __name__ == "__main__":
    run_script(__file__, main)
