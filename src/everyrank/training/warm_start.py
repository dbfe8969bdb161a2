"""`init_from`: loads weights that were saved elsewhere, and says what fitted."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from everyrank.errors import StudyError, bullets
from everyrank.tasks.base import Task
from everyrank.tasks.weight_names import with_own_names
from everyrank.training import starting_classes


def summarise(report: dict[str, list[str]]) -> str:
    return bullets(
        f"{len(names)} {what.replace('_', ' ')}"
        + (f": {', '.join(names[:5])}" if names and what != "loaded" else "")
        + (", ..." if len(names) > 5 and what != "loaded" else "")
        for what, names in report.items()
    )


def warm_start(
    model: nn.Module, path: Path, allow_partial: bool, task: Task | None = None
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
    try:
        given = with_own_names(stored, own)
        notes = _adapt_to_data(task, model, given) if task else {}
    except StudyError as error:
        raise StudyError(f"init_from: {path}: {error}") from error
    given = {n: t for n, t in given.items() if not (task and n in task.buffers_of_labels)}
    loaded = {n: t for n, t in given.items() if n in own and own[n].shape == t.shape}
    filled = {id(own[name]) for name in loaded}  # A tied weight needs only one of its names.
    filled |= {id(own[name]) for name in (task.buffers_from_data if task else ()) if name in own}
    if task and not task.saves_frozen_weights:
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
    return report | notes


def _adapt_to_data(task: Task, model: nn.Module, given: dict[str, Tensor]) -> dict[str, list[str]]:
    earlier = starting_classes.info_of_starting_run(task)
    if earlier is None:
        lost: list[str] = [key for key in ("classes", "columns") if key in task.info]
        return {"not_compared_as_that_run_has_lost_its_dataset.json": lost} if lost else {}
    starting_classes.refuse_other_columns(task, earlier)
    return starting_classes.match_classes(task, model, given, earlier)


def warm_start_task(task: Task, model: nn.Module) -> dict[str, list[str]]:
    assert task.starting_weights
    return warm_start(model, task.starting_weights, task.settings.init_partial, task)
