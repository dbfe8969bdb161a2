"""scikit-learn's scorers on a whole split's predictions, and bootstrap intervals."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from everyrank.train.held_out import HeldOut
from everyrank.utils.errors import StudyError, require
from everyrank.utils.findings.training import NO_INTERVAL, UNDEFINED_METRIC
from everyrank.utils.metrics import is_regression_scorer
from everyrank.utils.storage import Record

RESAMPLES = 1000
_LARGEST_SHARE_UNDEFINED = 0.1
# For labels that are all alike, scikit-learn gives these as 0 or 1, without a warning.
_NEED_TWO_LABELS = {"average_precision", "matthews_corrcoef", "r2", "explained_variance"}
_NEED_TWO_LABELS |= {"d2_absolute_error_score", "d2_brier_score", "d2_log_loss_score"}
Statistic = Callable[[np.ndarray], float]
"""Computes a metric on the samples at some positions, which may repeat."""


class Undefined(Exception):
    """A metric has no value on these samples. The message says why."""


@cache
def _estimator_type(is_classifier: bool) -> type:
    """A scorer wants an estimator. This one's inputs are positions among the predictions."""
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

    class Predicted(ClassifierMixin if is_classifier else RegressorMixin, BaseEstimator):  # type: ignore[misc]
        def __init__(self, held_out: HeldOut) -> None:
            self.held_out, self.classes_ = held_out, np.arange(len(held_out.classes))

        def predict(self, positions: np.ndarray) -> np.ndarray:
            return self.held_out.predicted[positions]

        def predict_proba(self, positions: np.ndarray) -> np.ndarray:
            return self.held_out.probabilities[positions]

    return Predicted


@cache
def _scorer(name: str) -> Any:
    from sklearn.metrics import get_scorer

    return get_scorer(name)


def _score(name: str, held_out: HeldOut, positions: np.ndarray) -> float:
    from sklearn.exceptions import UndefinedMetricWarning

    labels = held_out.labels[positions]
    if name in _NEED_TWO_LABELS and np.ptp(labels) == 0:
        raise Undefined("all labels are the same")
    if name == "matthews_corrcoef" and np.ptp(held_out.predicted[positions]) == 0:
        raise Undefined("all predictions are the same")
    estimator = _estimator_type(bool(held_out.classes))(held_out)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Such as on a class that the labels lack.
        warnings.simplefilter("error", UndefinedMetricWarning)
        try:
            value = float(_scorer(name)(estimator, positions, labels))
        except (UndefinedMetricWarning, ValueError) as error:
            # The rest of scikit-learn's message is about its own arguments and stand-in values.
            cause = " ".join(str(error).split()).partition(". ")[0].removesuffix(".")
            raise Undefined(cause.replace(" and being set to 0.0", "")) from error
    if not math.isfinite(value):
        raise Undefined("it is not a finite number")
    return value


@cache
def refuse_unfit(names: tuple[str, ...], classes: int) -> None:
    """Refuse a scorer that no split of this many classes could have. A regressor has 0."""
    require("sklearn", "metrics", "metrics")
    from sklearn.metrics import get_scorer_names

    for name in names:
        if is_regression_scorer(name) == bool(classes):
            kinds = ("a regressor", "a classifier")
            raise StudyError(
                f"metrics: {name} is for {kinds[not classes]}, and this is {kinds[bool(classes)]}."
            )
        if classes < 2:
            continue
        labels = np.array([*range(classes), *range(classes), 0, 1])
        logits = np.eye(classes)[[*labels[:-2], 1, 0]]
        ordinary = HeldOut([], [], labels, logits, list(map(str, range(classes))))
        try:
            _score(name, ordinary, np.arange(len(labels)))
        except Undefined as error:
            others = [f"{name}_macro", f"{name}_ovr"]
            advice = next((other for other in others if other in get_scorer_names()), "another")
            raise StudyError(
                f"metrics: {name} does not go with {classes} classes ({error}). Choose {advice}."
            ) from error


def scores(names: tuple[str, ...], held_out: HeldOut) -> Record:
    """An undefined metric is None, and `undefined_metrics` lists it with the reason."""
    refuse_unfit(names, len(held_out.classes))
    found, undefined = Record(), []
    for name in names:
        try:
            # A logit of minus infinity is a probability of 0.
            if not np.isfinite(
                held_out.probabilities if held_out.classes else held_out.outputs
            ).all():
                raise Undefined("some predictions are not finite")
            found[name] = _score(name, held_out, np.arange(len(held_out.labels)))
        except Undefined as error:
            found[name] = None
            undefined.append([name, str(error)])
    return found | ({"undefined_metrics": undefined} if undefined else {})


def _built_in(held_out: HeldOut) -> dict[str, Statistic]:
    """The metrics that `cnn` and `mlp` always have, which must not need scikit-learn."""
    labels = held_out.labels
    if held_out.classes:
        is_right = held_out.predicted == labels
        return {"accuracy": lambda positions: is_right[positions].mean()}
    errors = (held_out.predicted - labels) ** 2

    def r2(positions: np.ndarray) -> float:
        if np.ptp(labels[positions]) == 0:
            raise Undefined("all labels are the same")
        return 1 - errors[positions].mean() / labels[positions].var()

    return {"rmse": lambda positions: math.sqrt(errors[positions].mean()), "r2": r2}


def _resamples(units: np.ndarray) -> Iterator[np.ndarray]:
    """Draw as many units as there are, with replacement, and yield their samples' positions."""
    random, count = np.random.RandomState(0), units.max() + 1  # NumPy never changes its stream.
    for _ in range(RESAMPLES):
        draws = np.bincount(random.randint(count, size=count), minlength=count)
        yield np.repeat(np.arange(len(units)), draws[units])


def _values(statistic: Statistic, resamples: Iterator[np.ndarray]) -> Iterator[float]:
    for positions in resamples:
        try:
            yield statistic(positions)
        except Undefined:
            yield math.nan


def intervals(names: Sequence[str], held_out: HeldOut, results: Record) -> Record:
    """Return 95% percentile intervals over the groups, or else the samples.

    A metric that is undefined on many resamples gets none, which `undefined_metrics` says.
    """
    units = everyone = np.arange(len(held_out.labels))
    if all(held_out.groups):
        units = np.unique(np.array(held_out.groups, object), return_inverse=True)[1]
    statistics: dict[str, Statistic] = {name: partial(_score, name, held_out) for name in names}
    for name, statistic in _built_in(held_out).items():
        # A custom task may mean something else by the name.
        value, (own,) = results.get(name), _values(statistic, iter([everyone]))
        if isinstance(value, float) and math.isclose(value, own, rel_tol=1e-4, abs_tol=1e-5):
            statistics[name] = statistic
    found, undefined = Record(), list(results.get("undefined_metrics", ()))
    for name, statistic in statistics.items():
        if results[name] is None or units.max() == 0:
            continue
        values = np.array(list(_values(statistic, _resamples(units))))
        if (share := np.isnan(values).mean()) <= _LARGEST_SHARE_UNDEFINED:
            low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
            found |= {f"{name}_ci_low": low, f"{name}_ci_high": high}
        elif name in names:
            undefined.append([f"{name}'s interval", f"{share:.0%} of the resamples have no value"])
    return found | ({"undefined_metrics": undefined} if undefined else {})


def report_undefined(results: Record) -> None:
    """The keys of the evaluation may have prefixes such as `test_`."""
    for key in filter(lambda key: key.endswith("undefined_metrics"), results):
        for name, reason in results[key]:
            code = NO_INTERVAL if name.endswith("'s interval") else UNDEFINED_METRIC
            code.report(f"{key.removesuffix('undefined_metrics')}{name} is undefined: {reason}.")
