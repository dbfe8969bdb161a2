"""What is looked for in a run before its first step and after its last."""

from everyrank.data.mixtures import Split, parts_of
from everyrank.tasks.base import Task
from everyrank.tasks.classifying import reads_classes, refuse_wrong_labels
from everyrank.train import scorers
from everyrank.train.checks.sums import check_sums
from everyrank.train.loop import Loop
from everyrank.train.model_factory import ModelFactory
from everyrank.train.splits import review_splits
from everyrank.utils.errors import StudyError
from everyrank.utils.findings import collected
from everyrank.utils.findings.training import ADVICE, NO_GRADIENT, OTHER
from everyrank.utils.storage import Record


def before_training(make_model: ModelFactory, splits: dict[str, Split], data_ranks: int) -> None:
    task, sampler = make_model.task, make_model.sampler
    if (late := max(task.settings.shares_from_step, default=0)) > sampler.steps:
        raise StudyError(
            f"shares_from_step names step {late:,}, and the run ends after {sampler.steps:,}. "
            "Name an earlier step, or raise epochs."
        )
    if (busy := len(sampler.step(1).micro_batches)) < data_ranks:
        ADVICE.report(
            f"a step has {busy} micro-batches, so {data_ranks - busy} of the {data_ranks} "
            "data-parallel ranks are idle. Lower micro_batch or world_size."
        )
    if reads_classes(task.settings):
        for part in parts_of(splits["train"]).values():
            refuse_wrong_labels(part)
    review_splits(task, splits)
    check_sums(make_model)


def after_training(loop: Loop, scores: Record) -> Record:
    """Return the run's findings, and what it ran in place of the settings' optimizer."""
    history, task = loop.history, loop.strategy.train_module.task
    for sentence in (*loop.best_model.warnings(), *task.review_result(history.evaluations)):
        OTHER.report(sentence)
    scorers.report_undefined((history.last_evaluation or {}) | scores)
    if not any(step["grad_norm"] for step in history.steps):
        NO_GRADIENT.report(
            "no step had a gradient, so nothing was learnt. Check the loss or the rewards."
        )
    own = {
        "own_optimizer": loop.strategy.own_optimizer,
        "own_schedule": type(task).lr_at_step is not Task.lr_at_step,
    }
    return {"findings": collected()} | {key: value for key, value in own.items() if value}
