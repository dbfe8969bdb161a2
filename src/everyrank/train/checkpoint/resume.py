"""Compares a checkpoint with the run that resumes from it; `resume_from` may name any."""

import json
from pathlib import Path

from everyrank.study.provenance import RunConfig
from everyrank.tasks.train_module import TrainModule
from everyrank.train.checkpoint.files import Loaded, has_its_log
from everyrank.utils.errors import StudyError, bullets
from everyrank.utils.findings.running import CHANGED_AT_RESUME, STEPS_MISSING
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, differences

_UNDO_KEEP = "To take back an `everyrank keep`, delete kept.json in the run's folder."
_HARMLESS = (
    "world_size:",
    "nodes:",
    "git_commit:",
    "resume_from:",
    "checkpoint_every:",
    "everyrank:",
)


def check_compatible(
    folder: Path, checkpoint: Loaded, origin: Record, train_module: TrainModule, steps: int
) -> None:
    stored = checkpoint.tensors["model"].shapes
    own, settings = train_module.model.state_dict(keep_vars=True), train_module.task.settings
    needed = {name: t.shape for name, t in own.items() if t.requires_grad or name in stored}
    then, now = (RunConfig.recorded(record, settings) for record in (checkpoint.record, origin))
    unfit = now.bars_resuming(then, settings)
    unfit += ["data"] if checkpoint.record["data_fingerprint"] != origin["data_fingerprint"] else []
    unfit += ["model"] if stored != needed else []
    if unfit:
        restore = [
            f"{key}: {json.dumps(then.settings[key])}" for key in unfit if key in then.settings
        ]
        advice = f" To carry on, set {', '.join(restore)}." if len(restore) == len(unfit) else ""
        raise StudyError(
            f"{folder}: was trained with another {', '.join(unfit)}, so this run cannot resume "
            f"from it.{advice} To start from a run's weights alone, use init_from. " + _UNDO_KEEP
        )
    if checkpoint.history.step > steps:
        raise StudyError(
            f"{folder}: lies past this run's {steps} steps. Raise epochs or steps. " + _UNDO_KEEP
        )
    if checkpoint.history.step == steps and not checkpoint.history.steps:
        raise StudyError(
            f"{folder}: ends the run, whose records are in {_log_name(checkpoint)}. Restore that "
            "file beside it, or force a rerun."
        )


def _log_name(checkpoint: Loaded) -> str:
    return checkpoint.record["log"]["name"]


def announce_resume(folder: Path, checkpoint: Loaded, origin: Record) -> None:
    echo(f"resuming from step {checkpoint.history.step}: {folder}")
    if not has_its_log(folder, checkpoint.record):
        STEPS_MISSING.report(
            f"{_log_name(checkpoint)} is not beside it, so the tables will lack the earlier steps"
        )
    then, now = (part["settings"] | part["environment"] for part in (checkpoint.record, origin))
    now = {key: value for key, value in now.items() if key in then}
    then = {key: then[key] for key in now}
    if changes := [line for line in differences(then, now) if not line.startswith(_HARMLESS)]:
        CHANGED_AT_RESUME.report(f"since that checkpoint, these have changed:{bullets(changes)}")
