"""Tokenize the documents that a run trains on, for all runs with its tokenizer."""

from argparse import Namespace

from everyrank.cli.jobs import run_script
from everyrank.data.sources.parts import Part
from everyrank.study.loading import load_started
from everyrank.study.tokenizing import job_names, token_jobs
from everyrank.train.tokenizing import tokenize
from everyrank.utils.errors import StudyError


def main(given: Namespace) -> None:
    study, name = load_started(given.study), given.experiment
    run = study.run(name, given.run) if given.run else study.runs_of(name)[0]

    # A mixture has a job for each of its datasets of text.
    keys = [key for key in job_names(study, run).items() if given.dataset in (None, key[0])]
    if not keys:
        raise StudyError(f"{run.label} has no text to tokenize. That is for task lm on kind: text.")

    # Write the missing tokens, audit them, and put each run's first epoch in order.
    part, jobs = Part.parse(given.part) if given.part else None, token_jobs(study)
    for key in keys:
        tokenize(study, jobs[key], given.cores, part)


if __name__ == "__main__":
    run_script(__file__, main)
