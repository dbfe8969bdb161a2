"""Before `everyrank join`: refuse this machine unless it computes the running job's bits."""

import sys

from everyrank.study.loading import load_started
from everyrank.workflow.launch.rank import restart_pinned, run_as_rank


def main(path: str, experiment: str, name: str) -> None:
    study = load_started(path)
    run = study.run(experiment, name)
    if run.settings.portable:
        restart_pinned()
    from everyrank.train.job import Job, check_joiner

    check_joiner(Job.from_study(study, run))


if __name__ == "__main__":
    run_as_rank(lambda: main(*sys.argv[1:]))
