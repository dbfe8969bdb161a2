"""`init_from`: loads weights that were saved elsewhere, and says what fitted."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from everyrank.errors import StudyError, bullets
from everyrank.tasks.base import Task

_WRAPPERS = ("module", "_orig_mod")


def _own_name(name: str, known: set[str]) -> str:
    if name in known:
        return name
    bare = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    while bare not in known and bare.startswith("model."):
        bare = bare.removeprefix("model.")
    return bare if bare in known else name


def summarise(report: dict[str, list[str]]) -> str:
    return bullets(
        f"{len(names)} {what.replace('_', ' ')}"
        + (f": {', '.join(names[:5])}" if names and what != "loaded" else "")
        + (", ..." if len(names) > 5 and what != "loaded" else "")
        for what, names in report.items()
    )


def warm_start(
    model: nn.Module, path: Path, allow_partial: bool, needs_frozen: bool = True
) -> dict[str, list[str]]:
    """Return the names that were loaded, missing, unexpected and of another shape."""
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise StudyError(
            f"init_from: {path} is not a readable safetensors file ({error}). Name one, or a run."
        ) from error
    own = model.state_dict(keep_vars=True)
    known = set(own)
    given = {_own_name(name, known): tensor for name, tensor in stored.items()}
    loaded = {n: t for n, t in given.items() if n in own and own[n].shape == t.shape}
    filled = {id(own[name]) for name in loaded}  # A tied weight needs only one of its names.
    if not needs_frozen:
        filled |= {id(weight) for weight in model.parameters() if not weight.requires_grad}
    report = {
        "loaded": sorted(loaded),
        "missing": sorted(n for n, t in own.items() if n not in given and id(t) not in filled),
        "unexpected": sorted(given.keys() - known),
        "of_another_shape": sorted(given.keys() & known - loaded.keys()),
    }
    if not loaded:
        raise StudyError(
            f"init_from: nothing in {path} fits this model:{summarise(report)}\n"
            "Check the file and the model's sizes."
        )
    if not allow_partial and any(names for what, names in report.items() if what != "loaded"):
        raise StudyError(
            f"init_from: {path} fits this model only in part:{summarise(report)}\n"
            "To load what fits, add init_partial: true"
        )
    model.load_state_dict(loaded, strict=False)
    return report


def warm_start_task(task: Task, model: nn.Module) -> dict[str, list[str]]:
    assert task.starting_weights
    partial = task.settings.init_partial
    return warm_start(model, task.starting_weights, partial, task.saves_frozen_weights)
