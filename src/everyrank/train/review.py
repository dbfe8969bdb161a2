"""What is looked for in a run before its first step and after its last."""

import math

from everyrank.data.mixtures import Split, parts_of
from everyrank.data.sources.splits import FEWEST_TO_CUT
from everyrank.study.choosing import candidate_of
from everyrank.study.schema import Run
from everyrank.tasks.base import Task
from everyrank.tasks.classifying import reads_classes, refuse_wrong_labels
from everyrank.tasks.specialized import ScheduledTask
from everyrank.train import baselines, scorers
from everyrank.train.checks.sums import check_sums
from everyrank.train.history import numbers_of
from everyrank.train.loop import Loop
from everyrank.train.model_factory import ModelFactory
from everyrank.train.splits import review_splits
from everyrank.utils.errors import StudyError
from everyrank.utils.findings import collected
from everyrank.utils.findings.training import ADVICE, NO_BEST, NO_GRADIENT, NOT_FINITE, OTHER
from everyrank.utils.storage import Record


def _refuse_without_validation(run: Run, splits: dict[str, Split]) -> None:
    settings = run.settings
    is_by_default = settings.task_defaults.get("keep_best") and not candidate_of(run)
    is_asked_for = settings.best_by or settings.early_stopping or not is_by_default
    if run.chooses and is_asked_for and "validation" not in splits:
        raise StudyError(
            f"{run.label} chooses weights or settings, and {settings.dataset_label} has too few "
            f"samples, or groups, to cut a validation split from: that takes {FEWEST_TO_CUT}. "
            "Add data, set split.validation, or do without keep_best, early_stopping and the sweep."
        )


def before_training(
    run: Run, make_model: ModelFactory, splits: dict[str, Split], data_ranks: int
) -> None:
    task, sampler = make_model.task, make_model.sampler
    _refuse_without_validation(run, splits)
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
    chosen = history.best["step"] if history.best and loop.leads_with_best else history.step
    for sentence in task.review_result([e for e in history.evaluations if e["step"] <= chosen]):
        OTHER.report(sentence)
    if loop.best_model.is_asked_for and task.settings.keep_best and history.best is None:
        NO_BEST.report(
            f"{loop.best_model.metric} never had a value, so no weights were kept as the best."
        )
    scorers.report_undefined(scores)
    if not math.isfinite(scores.get("test_loss") or 0):
        NOT_FINITE.report("test_loss is not finite. Lower optimizer.lr, or scale the inputs.")
    prefix = "test_" if "test" in loop.held_out else "validation_"
    baselines.review(numbers_of(scores), prefix, task.settings.metrics)
    if not any(step["grad_norm"] for step in history.steps):
        NO_GRADIENT.report(
            "no step had a gradient, so nothing was learnt. Check the loss or the rewards."
        )
    own = {
        "own_optimizer": loop.strategy.own_optimizer,
        "own_schedule": type(task).lr_at_step is not Task.lr_at_step
        or isinstance(task, ScheduledTask),
    }
    return {"findings": collected()} | {key: value for key, value in own.items() if value}
