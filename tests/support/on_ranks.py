"""Runs several jobs on the ranks of one launch. A job named after a fault has it planted.

`name@5` stops after step 5, as a kill would, `name+` trains it with `shard_weights`, and `name*2`
with that `tensor_parallel`.
"""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import torch
from helpers import audit

from everyrank import EveryrankError, ShardStream, load_study
from everyrank.core.buffers import BufferChanges
from everyrank.core.fixed_point import FixedPointSum
from everyrank.core.rows import Packed, WholeSamples
from everyrank.strategies.ddp import Ddp
from everyrank.strategies.sharded.execution_order import ExecutionOrderCheck
from everyrank.tasks.cnn.task import CnnTask
from everyrank.train import batches
from everyrank.train.job import Job, train
from everyrank.train.step import TrainStep
from everyrank.workflow.launch.rank import run_as_rank

RANK = int(os.environ["RANK"])


def altered(owner, name, change):
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *a, **k: change(original, *a, **k))


def drop_a_row(read, split, rows, numbers):
    return read(split, rows, numbers[1:] if numbers.start == 0 else numbers)


def repeat_a_stretch(lookup, rows, row):
    """Use the start of a piece in place of a later stretch as long, so that counts still add up."""
    return [s._replace(start=0, stop=s.stop - s.start) for s in lookup(rows, row)]


def skip_all_reduce(send, total):
    with patch.object(total, "_group", None):
        send(total)


def spoil_loss(factor):
    def change(loss, task, model, batch):
        return loss(task, model, batch).total * (factor if RANK == 1 else 1)

    return altered(CnnTask, "loss", change)


def drift(apply, changes, *given):
    apply(changes, *given)
    with torch.no_grad():
        list(changes.tracked().values())[-2].add_(RANK * 1e-3)
    changes.snapshot()  # Or the next pass would undo it.


def defer_as_on_a_gpu(make, train_step, *given):
    make(train_step, *given)
    train_step.engine.defer_overflow_check(True)


FAULTS = {
    "Prices_deferred": lambda: altered(TrainStep, "__init__", defer_as_on_a_gpu),
    "blocks_by_rank": lambda: altered(
        ExecutionOrderCheck,
        "_go_to",
        lambda go_to, route, unit: go_to(route, RANK if unit == 0 else unit),
    ),
    "dropped_sample": lambda: altered(batches, "read_rows", drop_a_row),
    "repeated_sample": lambda: altered(
        WholeSamples, "__getitem__", lambda lookup, rows, row: lookup(rows, max(row, 1))
    ),
    "repeated_tokens": lambda: altered(Packed, "__getitem__", repeat_a_stretch),
    "skipped_all_reduce": lambda: altered(FixedPointSum, "send", skip_all_reduce),
    "sum_for_mean": lambda: altered(
        Ddp, "backward", lambda run, ddp, batch, weight, last: run(ddp, batch, weight * 2, last)
    ),
    "drifting_buffer": lambda: altered(BufferChanges, "apply", drift),
    "nan_exact": lambda: spoil_loss(float("nan")),
    "nan_ddp": lambda: spoil_loss(float("nan")),
    "nan_fsdp": lambda: spoil_loss(float("nan")),
    "overflow": lambda: spoil_loss(1e39),
    "audit_drops": lambda: altered(ShardStream, "positions", lambda get, s: get(s)[RANK:]),
    "audit_repeats": lambda: altered(
        ShardStream, "positions", lambda get, s: get(s)[[0, *range(len(get(s)))]]
    ),
}


def job_of(study, name):
    name, _, last_step = name.partition("@")
    name, _, split = name.partition("*")
    run = study.run(*name.removesuffix("+").split("/"))
    if split:
        changed = run.settings.model_copy(update={"tensor_parallel": int(split)})
        run = replace(run, settings=changed)
    if name.endswith("+"):
        run = replace(run, settings=run.settings.model_copy(update={"shard_weights": True}))
    return replace(Job.from_study(study, run), stop_after=int(last_step) if last_step else None)


def main():
    study = load_study(sys.argv[1])
    for name in sys.argv[2:]:
        with ExitStack() as stack:
            if name in FAULTS:
                stack.enter_context(FAULTS[name]())
            try:
                if name in study.datasets:
                    audit(study, name)
                else:
                    train(job_of(study, name))
            except EveryrankError as error:
                (study.layout.root / f"{name}.rank{RANK}.error").write_text(str(error))


run_as_rank(main)
