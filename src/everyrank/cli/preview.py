"""`everyrank preview`: the first rows of a run as its model gets them."""

import argparse
import re
from typing import Any

from everyrank.study.loading import load_started
from everyrank.study.state import StudyState
from everyrank.utils.progress import echo
from everyrank.utils.storage import read_record

# A terminal would act on these, and they come from the data.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _preview(arguments: argparse.Namespace) -> None:
    study = load_started(arguments.study)
    runs = study.runs_of(arguments.experiment)
    run = study.run(arguments.experiment, arguments.run) if arguments.run else runs[0]

    from everyrank.core.seeding import seed_everything
    from everyrank.data.shards.manifest import DATASET
    from everyrank.data.shards.reader import ShardDataset
    from everyrank.study.jobs import shard_dataset
    from everyrank.tasks.loading import load_task
    from everyrank.train.batches import BatchSampler
    from everyrank.train.job import Job
    from everyrank.train.preview import preview

    if StudyState(study).dataset(run.settings.dataset) is None:
        shard_dataset(study, run.settings.dataset)
    job = Job.from_study(study, run)
    revisions, dataset = job.find_provenance().revisions, read_record(job.data / DATASET, "dataset")
    seed_everything(run.settings.seed, "task")
    task = load_task(run.settings, dataset["info"])
    task.revisions, task.starting_weights = revisions, job.starting_weights
    splits = {name: ShardDataset(job.data / name) for name in dataset["splits"]}
    task.review_data(splits)
    rows = preview(task, BatchSampler(task, splits["train"]), max(0, arguments.rows))
    legend = " Scored tokens are in [[ ]]." if any("tokens" in row for row in rows) else ""
    echo(f"{run.label}: the first {len(rows)} rows of training.{legend}")
    for number, row in enumerate(rows, 1):
        echo(f"\n--- row {number}, from sample {row.pop('samples')}")
        for name, text in row.items():
            line = text if name == "tokens" else f"{name}: {text}"
            echo(_CONTROL.sub(lambda match: repr(match[0])[1:-1], line))


def add_command(commands: Any) -> None:
    parser = commands.add_parser("preview", help="print the first samples as the model gets them")
    parser.add_argument("study", help="a study file")
    parser.add_argument("experiment", help="a name under experiments:")
    parser.add_argument("run", nargs="?", help="which run of a sweep; default: the first")
    parser.add_argument("--rows", type=int, default=4, metavar="N", help="default: 4")
    parser.set_defaults(action=_preview)
