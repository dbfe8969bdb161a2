"""Counts one step's work on the pretend device, beside the model's own, and prints it as JSON."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pretend_device
import torch.distributed as dist
from counting import COUNTS, count_from_now_on
from helpers import sharded_study, write_idx, write_songs
from pretend_device import Operations

from everyrank.strategies.exact import Exact
from everyrank.train.job import Job, train
from everyrank.train.step import TrainStep
from everyrank.workflow.launch.rank import run_as_rank

COMMON = {"global_batch": 8, "micro_batch": 2, "steps": 3, "max_test_samples": 1, "parity_steps": 0}
COMMON |= {"cross_check_every": 0}  # It is due in the last step, and otherwise seldom.
LLAMA = {"width": 16, "layers": 16, "heads": 2, "feed_forward": 24, "max_seq_len": 16}
EXPERIMENTS = {
    "cnn": COMMON | {"task": "cnn", "dataset": "images"},
    "piano": COMMON | {"task": "piano", "dataset": "songs", "clip_norm": 0.01, "model": LLAMA},
}


@contextmanager
def around(owner, name, change):
    original = getattr(owner, name)
    with patch.object(owner, name, lambda *given, **named: change(original, *given, **named)):
        yield


def leave_out_operations(backward, *given, **named):
    before = COUNTS["operations"]
    loss = backward(*given, **named)
    COUNTS["operations"] = before
    return loss


def note_if_async(all_reduce, *given, async_op=False, **named):
    COUNTS["in_background"] += async_op
    return all_reduce(*given, async_op=async_op, **named)


def note_a_pickle(pickled, *given):
    COUNTS["pickled"] += 1
    return pickled(*given)


def work_of_the_last_step(study, name):
    found = {}

    def counted(run, *given):
        COUNTS.clear()
        collectives = dist.group.WORLD._get_sequence_number_for_group
        before, outcome = collectives(), run(*given)
        found.update({key: COUNTS[key] for key in ("operations", "waits", "pickled")})
        found["blocking"] = collectives() - before - COUNTS["in_background"]
        return outcome

    with (
        around(TrainStep, "run", counted),
        around(Exact, "backward", leave_out_operations),
        around(dist, "all_reduce", note_if_async),
        around(dist.distributed_c10d, "_object_to_tensor", note_a_pickle),
        Operations(),
    ):
        train(Job.from_study(study, study.run(name)))
    return found


def main():
    pretend_device.install()
    count_from_now_on()
    # Each rank has a copy of the same data, and only the first one's results are written.
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_idx(folder / "images")
        datasets = {"images": {"kind": "images", "source": folder / "images"}}
        datasets["songs"] = {"kind": "midi", "source": write_songs(folder / "songs")}
        study = sharded_study(folder, datasets, EXPERIMENTS)
        found = {name: work_of_the_last_step(study, name) for name in EXPERIMENTS}
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(found))


if __name__ == "__main__":
    run_as_rank(main)
