"""Sends each step's numbers to `progress.json`, TensorBoard and W&B. The tables never read them."""

import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from everyrank.study.run_folder import PROGRESS
from everyrank.study.schema import Run
from everyrank.train.checkpoint.files import writing
from everyrank.utils.progress import SECONDS_BETWEEN_LINES
from everyrank.utils.storage import Record, write_record, write_text

Track = Callable[[int, Record], None]
_WANDB_ID = "wandb/unfinished.json"


def _tensorboard(run: Run, done: int, stack: ExitStack) -> Track:
    from torch.utils.tensorboard import SummaryWriter

    # Steps that a killed job logged after its last checkpoint are about to be logged again.
    writer = stack.enter_context(
        SummaryWriter(str(run.folder / "tensorboard"), purge_step=done + 1)
    )

    def track(step: int, numbers: Record) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    return track


def _wandb(run: Run, done: int, stack: ExitStack) -> Track:
    import wandb

    # One W&B run lasts over all restarts, until the training has finished.
    id_file = run.folder / _WANDB_ID
    settings = run.settings.model_dump(mode="json")
    if not id_file.exists() or (done == 0 and json.loads(id_file.read_bytes())[1] != settings):
        write_text(id_file, json.dumps([uuid.uuid4().hex[:16], settings]))
    named: dict[str, Any] = {"name": run.label, "group": run.experiment, "dir": run.folder}
    named |= {"id": json.loads(id_file.read_bytes())[0], "resume": "allow"}
    session = stack.enter_context(wandb.init(config=settings, allow_val_change=True, **named))
    session.summary["resumed_from_step"] = done
    return lambda step, numbers: session.log(numbers, step=step)


def _progress_file(run: Run, done: int, steps: int) -> Track:
    """Keep `progress.json` up to date, for whoever asks from another terminal or machine."""
    started, written, latest = time.time(), 0.0, dict[str, Any]()

    def track(step: int, numbers: Record) -> None:
        nonlocal written
        latest.update(numbers)
        if (now := time.time()) - written < SECONDS_BETWEEN_LINES:
            return
        left = (now - started) / (step - done) * (steps - step) if step > done else None
        place = {"host": socket.gethostname(), "pid": os.getpid(), "time": now}
        record = {"step": step, "steps": steps, "seconds_left": left, "latest": latest}
        with writing(run.folder / PROGRESS):
            write_record(run.folder / PROGRESS, "progress", record | place)
        written = now

    return track


@contextmanager
def tracking(run: Run, done: int, steps: int, active: bool) -> Iterator[Track]:
    with ExitStack() as stack:
        starts = {"tensorboard": _tensorboard, "wandb": _wandb}
        trackers = [starts[name](run, done, stack) for name in run.settings.trackers if active]
        trackers += [_progress_file(run, done, steps)] if active else []

        def track(step: int, numbers: Record) -> None:
            for tracker in trackers:
                tracker(step, numbers)

        yield track


def forget_finished(run: Run) -> None:
    for name in (PROGRESS, _WANDB_ID):
        (run.folder / name).unlink(missing_ok=True)
