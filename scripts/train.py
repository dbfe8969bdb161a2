"""Train one run, under torchrun or alone."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.study.loading import load_started
from everyrank.workflow.launch.rank import restart_pinned


def main(given: Namespace) -> None:
    study = load_started(given.study)
    run = study.run(given.experiment, given.run)
    if run.settings.portable:
        restart_pinned()  # The CPU's kernels have to be pinned before torch is imported.
    from everyrank.train.job import Job, finished_already, fit, joined, save_result

    job = Job.from_study(study, run, given.force or given.rerun, given.key)
    with joined(job) as ranks:
        # Find the shards and the initial weights in the store.
        inputs = ranks.on_rank_zero(job.find_inputs)

        # A finished run with the same samples and settings has the same weights.
        if not ranks.on_rank_zero(lambda: finished_already(job, inputs)):
            # Build the model, resume, run train/loop.py to the end, check, and export.
            fit(job, inputs, ranks)

        # Link the result into the store, where only `everyrank clean` deletes it.
        ranks.on_rank_zero(lambda: save_result(job, inputs))


if __name__ == "__main__":
    run_script(__file__, main)
