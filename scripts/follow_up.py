"""Run a job that follows training."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.study import store
from everyrank.study.loading import load_started
from everyrank.study.run_folder import has_diverged
from everyrank.study.state import FOLLOW_UP, StudyState
from everyrank.utils.errors import DataError, StudyError, suggest
from everyrank.utils.storage import replacing_folder, write_record
from everyrank.utils.user_code import load_reference


def main(given: Namespace) -> None:
    study = load_started(given.study)
    run, state = study.run(given.experiment, given.run), StudyState(study)
    jobs = run.settings.follow_ups()
    if given.job not in jobs:
        advice = f"; {suggest(given.job, jobs)}" if jobs else ""
        raise StudyError(f"{run.label} has no job '{given.job}' that follows training{advice}")

    # The task's function reads the run's folder, which may show another result until now.
    store.publish_run(state, run)
    if (digest := state.follow_up_digest(run, given.job)) is None:
        raise DataError(f"{run.folder}: has no result for the study as it stands. Train it first.")

    job = jobs[given.job]
    with replacing_folder(run.folder / job.folder) as fresh:
        if not has_diverged(state.result(run)):
            load_reference(run.settings.locate(job.function))(run.settings, run.folder, fresh)
        write_record(fresh / FOLLOW_UP, "follow-up", {"digest": digest})


if __name__ == "__main__":
    run_script(__file__, main)
