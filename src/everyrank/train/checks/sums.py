"""Finds a loss or a metric that would be divided by the wrong number, before it costs a run."""

from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from everyrank.core.seeding import seed_everything
from everyrank.tasks.base import Row, Task, each_phase
from everyrank.tasks.embedding import EmbeddingTask
from everyrank.tasks.specialized import collate_rows, generates
from everyrank.tasks.train_module import TrainModule
from everyrank.train.batches import read_rows, to_device
from everyrank.train.model_factory import ModelFactory
from everyrank.utils.errors import describe
from everyrank.utils.findings.training import (
    BARE_SUM,
    DIVIDED_BY_COUNT,
    MEAN_LOSS,
    MEAN_METRIC,
    SUMS_NOT_TRIED,
)
from everyrank.utils.user_code import is_user_code

# Given every row twice, a sum doubles and a mean stays. Random draws blur both.
_LOW, _HIGH = 0.7, 1.4
_TRIALS = 8


def is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return np.prod(value.shape) == 1
    return isinstance(value, Real | np.bool_)


def check_divisors(task: Task, results: Mapping[str, Any], count: float, rows: int) -> None:
    """`count` is what the loss is summed over. Another sum may be over that, or over the rows."""
    bare = [n for n, value in results.items() if is_number(value) and not n.endswith("loss")]
    if bare and count != rows:
        code = DIVIDED_BY_COUNT if type(task).evaluate is Task.evaluate else BARE_SUM
        code.report(
            f"{task.settings.task}: {', '.join(bare)} would be divided by the task's count, which "
            "is not its number of rows. That is wrong for a sum over rows, such as exact matches. "
            "Say what each is divided by: return everyrank.Mean(total, terms)."
        )


def _numbers(results: Mapping[str, Any], prefix: str) -> dict[str, float]:
    return {prefix + name: float(value) for name, value in results.items() if is_number(value)}


class _Trials:
    """Adds up what a spare model returns for some rows, and for the same rows twice."""

    def __init__(self, spare: TrainModule, rows: list[Row]) -> None:
        self._spare, self._rows, self._task = spare, rows, spare.task
        self._device = next(spare.parameters()).device
        self._sums: dict[int, Counter[str]] = {1: Counter(), 2: Counter()}
        self.evaluated: tuple[Mapping[str, Any], float, int] | None = None

    def _of_training(self, rows: list[Row]) -> dict[str, float]:
        batch = collate_rows(self._task, rows, training=True)
        loss = self._spare.train()(to_device(batch, self._device))
        found = {"loss": float(loss.total), "count": self._spare.count(batch, len(rows))}
        return found | _numbers(loss.metrics, "the metric ")

    def _of_evaluation(self, rows: list[Row]) -> dict[str, float]:
        batch = collate_rows(self._task, rows, training=False)
        results = self._spare.eval()(to_device(batch, self._device), evaluating=True)
        self.evaluated = (results, self._spare.count(batch, len(rows)), len(rows))
        is_own = type(self._task).evaluate is not Task.evaluate
        return _numbers(results, "evaluate's ") if is_own else {}

    def run(self, number: int, evaluating: bool) -> None:
        found = {}
        for copies in self._sums:
            seed_everything(self._task.settings.seed, "mean or sum", number)
            of = self._of_evaluation if evaluating else self._of_training
            found[copies] = of(self._rows * copies)
        for copies, sums in self._sums.items():
            sums.update(found[copies])

    def means(self) -> list[str]:
        once, twice = self._sums.values()
        stay = [name for name in once if once[name] and _LOW < twice[name] / once[name] < _HIGH]
        return [] if "count" in stay else stay  # A task may count batches, and return means.


@torch.no_grad()
def check_sums(make_model: ModelFactory) -> None:
    make_model.task.run_state.step = 1
    for phase in each_phase(make_model.task):
        _check_sums_of_phase(make_model, phase)


def _check_sums_of_phase(make_model: ModelFactory, phase: str) -> None:
    task, sampler = make_model.task, make_model.sampler
    settings, step = task.settings, sampler.step(1)
    if not is_user_code(settings.task) or generates(task):
        return
    has_one_row = max(settings.micro_batch, settings.test_batch or 1) == 1
    if has_one_row and type(task).count is Task.count:
        return  # The mean of one row is its sum.
    numbers = step.micro_batches[0]
    rows = read_rows(sampler.split, step.rows, numbers[: max(2, len(numbers) // 2)])
    # Without parity steps, the device may have no room for a whole model.
    trials = _Trials(make_model() if settings.parity_steps else make_model.on_cpu(), rows)
    try:
        for evaluating in (False, True):
            for number in range(_TRIALS):
                task.run_state.phase = phase
                trials.run(number, evaluating)
                if not trials.means():
                    break
    except Exception as error:  # A model may rightly take only the batches of its own run.
        SUMS_NOT_TRIED.report(f"could not try the task on doubled rows: {describe(error)}")
    if "loss" in (means := trials.means()):
        MEAN_LOSS.report(
            f"{settings.task}: loss seems to return a mean, not a sum: it stays the same when the "
            "rows are doubled. The loop divides by the step's count, so losses and gradients "
            'would be far too small. Use reduction="sum".'
        )
    elif means and not isinstance(task, EmbeddingTask):  # There, a row is its own copy's rival.
        MEAN_METRIC.report(
            f"{settings.task}: {', '.join(means)} stays the same when the rows are doubled, so it "
            "seems to be a batch's mean. Divided by the count, it would be far too small. Return "
            "a sum, or everyrank.Mean(total, terms)."
        )
    if trials.evaluated and isinstance(trials.evaluated[0], Mapping):
        check_divisors(task, *trials.evaluated)
