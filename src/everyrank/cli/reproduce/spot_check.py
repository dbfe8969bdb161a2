"""The two checkpoints between which `reproduce --from-step` trains, and how they compare."""

from pathlib import Path
from typing import TYPE_CHECKING

from everyrank.cli.reproduce import explain
from everyrank.cli.reproduce.recorded import Recorded
from everyrank.study.run_folder import RunFolder
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.progress import echo

if TYPE_CHECKING:
    from torch import Tensor

_MOST_NAMED = 5


def next_checkpoint(run: Recorded, from_step: int) -> int:
    """Return the step of the checkpoint after this one, if both are whole."""
    from everyrank.train.checkpoint import files as checkpoints  # Late: it imports torch.

    folder, kept = run.path, run.checkpoints()
    steps = sorted(kept)
    if from_step in steps[:-1]:
        to_step = steps[steps.index(from_step) + 1]
        for step in (from_step, to_step):
            checkpoints.verify(kept[step])
        return to_step
    listed = ", ".join(map(str, steps))
    if len(steps) < 2:
        has = f"only that of step {listed}" if steps else "none"
        raise DataError(
            f"{folder}: --from-step needs two checkpoints, and this run has {has}. Leave the "
            "option out. checkpoint_every and keep_checkpoints decide which a run keeps."
        )
    raise DataError(
        f"{folder}: cannot replay from step {from_step}. Its checkpoints are of steps {listed}; "
        "give --from-step any but the last."
    )


def _same_bits(then: "Tensor", now: "Tensor") -> bool:
    """Comparing values would take -0.0 for 0.0, and no NaN for itself."""
    import torch

    if (then.shape, then.dtype) != (now.shape, now.dtype):
        return False
    return torch.equal(*(t.contiguous().flatten().view(torch.uint8) for t in (then, now)))


def compare_ends(run: Recorded, from_step: int, to_step: int, target: Path) -> bool:
    """Return whether the replay in `target` ended with the recorded checkpoint's tensors."""
    from everyrank.train.checkpoint import files as checkpoints

    ends = (run.checkpoints()[to_step], RunFolder(target).checkpoints_tagged()[-1])
    before, after = map(checkpoints.verify, ends)
    then, now = map(checkpoints.load, ends)
    total, differing = 0, []
    for group in then.tensors:
        old, new = then.tensors[group], now.tensors[group]
        for name in sorted({*old, *new}):
            total += 1
            if not (name in old and name in new and _same_bits(old[name], new[name])):
                differing.append(f"{group}/{name}")
    replayed = f"Replayed from step {from_step} to step {to_step}"
    if not differing:
        echo(f"{replayed}: the checkpoint's {total} tensors are the same, bit for bit.")
        return True
    named = bullets(differing[:_MOST_NAMED])
    echo(
        f"{replayed}: {len(differing)} of the checkpoint's {total} tensors differ, such as:{named}"
    )
    trained = [step for step in now.history.steps if step["step"] > from_step]
    echo(explain.closeness_of_steps(run.steps, trained))
    echo(explain.causes(before, after, run.steps, trained))
    return False
