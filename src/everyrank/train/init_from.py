"""`init_from`: loads weights that were saved elsewhere, and says what fitted."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from everyrank.data.sources.causes import abridged
from everyrank.study.run_folder import RunFolder
from everyrank.tasks.base import Task
from everyrank.tasks.settings import WEIGHTS
from everyrank.tasks.specialized import FineTuningTask
from everyrank.tasks.weight_names import with_own_names
from everyrank.utils.errors import StudyError, bullets
from everyrank.utils.storage import Record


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
    tuned = task if isinstance(task, FineTuningTask) else FineTuningTask
    given = {n: t for n, t in given.items() if n not in tuned.buffers_of_labels}
    loaded = {n: t for n, t in given.items() if n in own and own[n].shape == t.shape}
    filled = {id(own[name]) for name in loaded}  # A tied weight needs only one of its names.
    filled |= {id(own[name]) for name in tuned.buffers_from_data if name in own}
    if not tuned.saves_frozen_weights:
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
    earlier = info_of_starting_run(task)
    if earlier is None:
        lost: list[str] = [key for key in ("classes", "columns") if key in task.info]
        return {"not_compared_as_that_run_has_lost_its_dataset.json": lost} if lost else {}
    refuse_other_columns(task, earlier)
    return match_classes(task, model, given, earlier)


def warm_start_task(task: Task, model: nn.Module) -> dict[str, list[str]]:
    assert task.starting_weights
    return warm_start(model, task.starting_weights, task.settings.init_partial, task)


def info_of_starting_run(task: Task) -> Record | None:
    """Return the facts about its dataset: empty for a loose file, and None if they are lost."""
    path = task.starting_weights and task.starting_weights.resolve()
    folder = RunFolder.holding(path.parent) if path and path.name == WEIGHTS else None
    if folder is None:
        return {}
    record = folder.dataset()
    return record["info"] if record else None


def refuse_other_columns(task: Task, earlier: Record) -> None:
    then, now = earlier.get("columns"), task.info.get("columns")
    if then and now and then != now and sorted(then) == sorted(now):
        raise StudyError(
            f"its table has the columns in the order {abridged(then, 10)}, and this one has "
            f"{abridged(now, 10)}. Save the columns in that order."
        )


def match_classes(
    task: Task, model: nn.Module, given: dict[str, Tensor], earlier: Record
) -> dict[str, list[str]]:
    """Reorder or take out the head among the `given` weights, and say which was done."""
    then, now = (list(map(str, info.get("classes") or ())) for info in (earlier, task.info))
    partial = task.settings.init_partial
    if not (then and now) or then == now or (partial and len(then) != len(now)):
        return {}  # A head of another size is left out for its shape.
    own = model.state_dict()
    head = task.class_layer(model) if isinstance(task, FineTuningTask) else None
    difference = f"its classes are {abridged(then, 10)}, and this dataset's are {abridged(now, 10)}"
    if head is None:
        sizes = {len(now), 1} if len(now) == 2 else {len(now)}
        if not any(weight.ndim and len(weight) in sizes for weight in model.parameters()):
            return {}
        raise StudyError(
            f"{difference}. Give the task a method class_layer that names the layer which scores "
            "the classes, or returns '' if there is none."
        )
    names = [name for name in given if head and name.startswith(f"{head}.") and name in own]
    has_rows = all((len(given[name]), len(own[name])) == (len(then), len(now)) for name in names)
    if not names:
        return {}
    if has_rows and set(now) <= set(then):
        rows = [then.index(name) for name in now]
        given.update({name: given[name][rows] for name in names})
        return {"matched_by_class_name": names}
    if not partial:
        raise StudyError(
            f"{difference}. Name the classes alike, or add  init_partial: true  to start with a "
            "new head."
        )
    for name in names:
        del given[name]
    return {"left_out_for_other_classes": names}
