"""Compares a checkpoint with the run that carries on from it; `resume_from` may name any."""

from pathlib import Path

from everyrank.errors import StudyError, bullets
from everyrank.progress import say, warn
from everyrank.storage import Record, differences
from everyrank.tasks.objective import Objective
from everyrank.training.checkpoints import Checkpoint, has_its_log

_HARMLESS = ("world_size:", "nodes:", "git_commit:", "resume_from:", "checkpoint_every:")


def _essentials(origin: Record, model_keys: tuple[str, ...]) -> Record:
    """Return what fixes the order of samples and the form of the optimizer's state."""
    settings = origin["settings"]
    return {key: settings[key] for key in ("task", "seed", "global_batch", "max_samples")} | {
        "data": origin["data_fingerprint"],
        "optimizer.name": settings["optimizer"]["name"],
        **{f"model.{key}": settings["model"].get(key) for key in model_keys},
    }


def refuse_unfit(
    folder: Path, checkpoint: Checkpoint, origin: Record, objective: Objective, steps: int
) -> None:
    stored = {name: tensor.shape for name, tensor in checkpoint.tensors["model"].items()}
    row_keys = objective.task.settings.keys_that_lay_out_rows
    own = objective.model.state_dict(keep_vars=True)
    needed = {name: t.shape for name, t in own.items() if t.requires_grad or name in stored}
    then = _essentials(checkpoint.record, row_keys) | {"model": stored}
    now = _essentials(origin, row_keys) | {"model": needed}
    if unfit := [key for key in now if then[key] != now[key]]:
        raise StudyError(
            f"{folder}: was trained with another {', '.join(unfit)}, so this run cannot carry on "
            "from it. To start from a run's weights alone, use init_from."
        )
    if checkpoint.history.step > steps:
        raise StudyError(f"{folder}: lies past this run's {steps} steps. Raise epochs or steps.")
    if checkpoint.history.step == steps and not checkpoint.history.steps:
        raise StudyError(
            f"{folder}: ends the run, whose records are in {_log_name(checkpoint)}. Restore that "
            "file beside it, or force a rerun."
        )


def _log_name(checkpoint: Checkpoint) -> str:
    return checkpoint.record["log"]["name"]


def announce_resume(folder: Path, checkpoint: Checkpoint, origin: Record) -> None:
    say(f"resuming from step {checkpoint.history.step}: {folder}")
    if not has_its_log(folder, checkpoint.record):
        warn(f"{_log_name(checkpoint)} is not beside it, so the tables will lack the earlier steps")
    then, now = (part["settings"] | part["environment"] for part in (checkpoint.record, origin))
    now = {key: value for key, value in now.items() if key in then}
    then = {key: then[key] for key in now}
    if changes := [line for line in differences(then, now) if not line.startswith(_HARMLESS)]:
        warn(f"since that checkpoint, these have changed:{bullets(changes)}")
