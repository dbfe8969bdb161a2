"""Sends each step's numbers to TensorBoard or Weights & Biases. The tables never read them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from everyrank.storage import Record
from everyrank.study.schema import Run

Track = Callable[[int, Record], None]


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

    config = run.settings.model_dump(mode="json") | {"resumed_from_step": done}
    named: dict[str, Any] = {"name": run.label, "group": run.experiment, "dir": run.folder}
    session = stack.enter_context(wandb.init(config=config, **named))
    return lambda step, numbers: session.log(numbers, step=step)


@contextmanager
def tracking(run: Run, done: int, active: bool) -> Iterator[Track]:
    with ExitStack() as stack:
        starts = {"tensorboard": _tensorboard, "wandb": _wandb}
        trackers = [starts[name](run, done, stack) for name in run.settings.trackers if active]

        def track(step: int, numbers: Record) -> None:
            for tracker in trackers:
                tracker(step, numbers)

        yield track
