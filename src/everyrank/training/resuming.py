"""Holds a checkpoint against the run that carries on from it; `resume_from` may name any."""

from pathlib import Path

from torch import nn

from everyrank.errors import StudyError, bullets
from everyrank.progress import say, warn
from everyrank.storage import Record, differences
from everyrank.training.checkpoints import Checkpoint

_HARMLESS = ("world_size:", "nodes:", "git_commit:", "resume_from:", "checkpoint_every:")


def _essentials(origin: Record) -> Record:
    """Return what fixes the order of samples and the form of the optimizer's state."""
    settings = origin["settings"]
    return {key: settings[key] for key in ("task", "seed", "global_batch", "max_samples")} | {
        "data": origin["data_fingerprint"],
        "optimizer.name": settings["optimizer"]["name"],
        "model.max_seq_len": settings["model"].get("max_seq_len"),
    }


def refuse_unfit(
    folder: Path, checkpoint: Checkpoint, origin: Record, model: nn.Module, steps: int
) -> None:
    stored = {name: tensor.shape for name, tensor in checkpoint.tensors["model"].items()}
    own = model.state_dict(keep_vars=True)
    needed = {name: t.shape for name, t in own.items() if t.requires_grad or name in stored}
    then = _essentials(checkpoint.record) | {"model": stored}
    now = _essentials(origin) | {"model": needed}
    if unfit := [key for key in now if then[key] != now[key]]:
        raise StudyError(
            f"{folder}: was trained with another {', '.join(unfit)}, so this run cannot carry on "
            "from it. To start from a run's weights alone, use init_from."
        )
    if checkpoint.step > steps:
        raise StudyError(f"{folder}: lies past this run's {steps} steps. Raise epochs or steps.")


def announce_resume(folder: Path, checkpoint: Checkpoint, origin: Record) -> None:
    say(f"resuming from step {checkpoint.step}: {folder}")
    then, now = (part["settings"] | part["environment"] for part in (checkpoint.record, origin))
    if changes := [line for line in differences(then, now) if not line.startswith(_HARMLESS)]:
        warn(f"since that checkpoint, these have changed:{bullets(changes)}")
