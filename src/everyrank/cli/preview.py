"""`everyrank preview`: the first rows of a run as its model gets them."""

import argparse
import re
from typing import Any

from everyrank.study.loading import load_started
from everyrank.utils.progress import echo

# A terminal would act on these, and they come from the data.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _preview(arguments: argparse.Namespace) -> None:
    study = load_started(arguments.study)
    runs = study.runs_of(arguments.experiment)
    run = study.run(arguments.experiment, arguments.run) if arguments.run else runs[0]

    from everyrank.data.mixtures import read_dataset
    from everyrank.study.inputs import inputs_of
    from everyrank.study.jobs import shard_if_needed
    from everyrank.train.batches import BatchSampler
    from everyrank.train.job import make_task
    from everyrank.train.loading import load_model
    from everyrank.train.preview import preview
    from everyrank.train.splits import open_splits, review_splits
    from everyrank.train.uses import FrozenModels

    shard_if_needed(study, run)
    provenance, data, weights, _, used = inputs_of(study, run)
    info = read_dataset(data, run.settings.dataset)["info"]
    task = make_task(run.settings, info, provenance.revisions, weights)
    task.run_state.uses = FrozenModels(list(used), lambda name: load_model(used[name]))
    splits = open_splits(task, data)
    review_splits(task, splits)
    sampler = BatchSampler(task, splits["train"])
    if sampler.mixture:
        echo(f"{run.label}: {sampler.mixture.describe(sampler.steps)}")
    rows = preview(task, sampler, max(0, arguments.rows))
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
