"""`init_from` a run on other data: a class, or a column, must not get another one's weights."""

from torch import Tensor, nn

from everyrank.errors import StudyError
from everyrank.sources.causes import some
from everyrank.storage import Record
from everyrank.study.run_folder import RunFolder
from everyrank.tasks.base import Task
from everyrank.tasks.settings import WEIGHTS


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
            f"its table has the columns in the order {some(then, 10)}, and this one has "
            f"{some(now, 10)}. Save the columns in that order."
        )


def match_classes(
    task: Task, model: nn.Module, given: dict[str, Tensor], earlier: Record
) -> dict[str, list[str]]:
    """Reorder or take out the head among the `given` weights, and say which was done."""
    then, now = (list(map(str, info.get("classes") or ())) for info in (earlier, task.info))
    partial = task.settings.init_partial
    if not (then and now) or then == now or (partial and len(then) != len(now)):
        return {}  # A head of another size is left out for its shape.
    own, head = model.state_dict(), task.class_layer(model)
    difference = f"its classes are {some(then, 10)}, and this dataset's are {some(now, 10)}"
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
