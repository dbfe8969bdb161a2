"""The doctor's work on each rank: `<probe>` or `<experiment>/<variation>`, one after another."""

from pathlib import Path

import torch

from everyrank.cli.doctor import findings, probes
from everyrank.cli.doctor.trial_study import variation
from everyrank.core.ranks import Ranks
from everyrank.study.loading import load_study
from everyrank.train import environment
from everyrank.train.job import Job, train

PROBES = {"collectives": probes.collectives, "attention": probes.attention_kernels}


def work(folder: Path, jobs: list[str]) -> None:
    study = load_study(folder / "study.json")
    settings = study.runs[0].settings
    ranks = Ranks(settings.device, stall_timeout=settings.stall_timeout)
    for job in jobs:
        if ranks.is_rank_zero:
            (folder / "started").write_text(job)
        torch.use_deterministic_algorithms(False)  # As in a new process.
        if job in PROBES:
            environment.set_up(settings, ranks)
            for finding in PROBES[job](ranks):
                if ranks.is_rank_zero:
                    findings.append(folder / "findings.jsonl", finding)
        else:
            experiment, name = job.split("/")
            train(Job.from_study(study, variation(study.run(experiment), name)))
