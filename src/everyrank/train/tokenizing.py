"""The job that tokenizes a dataset, audits the tokens, and orders its runs' first epochs."""

import os
from pathlib import Path
from typing import Any

from everyrank.data.shards.manifest import DATASET
from everyrank.data.sources.parts import Part
from everyrank.study import pins, tokenizing
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState
from everyrank.study.tokenizing import TokenJob
from everyrank.utils.errors import DataError
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, read_record, write_record

# torch and transformers are imported late: a dataset of chats needs neither here.


def tokenize(study: Study, job: TokenJob, cores: int, part: Part | None = None) -> None:
    """With `part`, only write those shards' tokens, for a later call without it to finish."""
    state, first = StudyState(study), job.runs[0]
    if state.dataset(job.dataset) is None:
        raise state.unsharded(job.dataset)
    if (earlier := study.starting_run(first)) and state.stored(earlier) is None:
        raise DataError(f"{first.label} has the tokenizer of {earlier.label}. Train that first.")
    pins.pin(study.layout.pins, first.settings)
    data = state.folder_of(first, job.dataset)
    dataset, splits = read_record(data / DATASET, "dataset"), Record()
    task = _task_of(state, first, dataset) if dataset["info"].get("only_documents") else None
    for name in dataset["splits"]:
        if not (writer := task and task.token_writer(data / name, cores)):
            echo(f"{job.dataset}: is tokenized as it is read")
            break
        if part:
            writer.write_missing(part.number - 1, part.count)
            continue
        found = writer.finish()
        splits[name] = {key: found[key] for key in ("samples", "tokens")}
        splits[name]["folder"] = os.path.relpath(writer.folder, job.record(state).parent)
        echo(f"{job.dataset}: {found['tokens']:,} tokens in {found['samples']:,} {name} documents")
    if part:
        return
    if splits:
        _order_first_epochs(state, job, task, data / "train", dataset)
    record = {"digest": tokenizing.digest(state, job), "splits": splits}
    write_record(job.record(state), "tokens-audit", record)


def _task_of(state: StudyState, run: Run, dataset: Record) -> Any:
    from everyrank.train.job import make_task

    revisions = pins.pinned(state.study.layout.pins, run.settings)
    return make_task(run.settings, dataset["info"], revisions, state.starting_weights(run))


def _order_first_epochs(
    state: StudyState, job: TokenJob, task: Any, train: Path, dataset: Record
) -> None:
    """Otherwise a rank would, while all others wait with their GPUs."""
    from everyrank.train.epochs import SplitEpochs

    for run in job.runs:
        own = _task_of(state, run, dataset)
        own.tokenizer = task.tokenizer
        SplitEpochs(own, own.open_split(train)).rows(1)
