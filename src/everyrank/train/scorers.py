"""scikit-learn's scorers on a whole split's predictions, and bootstrap intervals."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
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
_OF_THE_POSITIVE_CLASS = {"f1", "precision", "recall", "jaccard", "average_precision"}
_OF_PROBABILITIES = {"neg_log_loss": "log_loss", "neg_brier_score": "brier_score_loss"}
_OF_PROBABILITIES |= {name: name for name in ("d2_log_loss_score", "d2_brier_score")}
_OF_PROBABILITIES["top_k_accuracy"] = "top_k_accuracy_score"
Statistic = Callable[[HeldOut, np.ndarray], float]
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
def _scorer(name: str, classes: int, positive: int) -> Any:
    """scikit-learn would take the classes from the labels, and the second as the positive one."""
    from sklearn import metrics

    if name in _OF_PROBABILITIES:
        function = getattr(metrics, _OF_PROBABILITIES[name])
        return metrics.make_scorer(
            function,
            response_method="predict_proba",
            greater_is_better=not name.startswith("neg_"),
            labels=list(range(classes)),
        )
    if classes == 2 and name in _OF_THE_POSITIVE_CLASS:
        method = "predict_proba" if name == "average_precision" else "predict"
        function = getattr(metrics, f"{name}_score")
        return metrics.make_scorer(function, response_method=method, pos_label=positive)
    if classes == 2 and name.endswith("_likelihood_ratio"):
        place, labels = name.startswith("neg_"), [1 - positive, positive]
        return metrics.make_scorer(
            lambda *both: metrics.class_likelihood_ratios(*both, labels=labels)[place],
            greater_is_better=not place,
        )
    return metrics.get_scorer(name)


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
            scorer = _scorer(name, len(held_out.classes), held_out.positive)
            value = float(scorer(estimator, positions, labels))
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


def _accuracy(held_out: HeldOut, positions: np.ndarray) -> float:
    return (held_out.predicted[positions] == held_out.labels[positions]).mean()


def _cross_entropy(held_out: HeldOut, positions: np.ndarray) -> float:
    return -np.log(held_out.probabilities[positions, held_out.labels[positions]] + 1e-300).mean()


def _errors(held_out: HeldOut, positions: np.ndarray) -> np.ndarray:
    return held_out.predicted[positions] - held_out.labels[positions]


def _mse(held_out: HeldOut, positions: np.ndarray) -> float:
    return (_errors(held_out, positions) ** 2).mean()


def _r2(held_out: HeldOut, positions: np.ndarray) -> float:
    if np.ptp(labels := held_out.labels[positions]) == 0:
        raise Undefined("all labels are the same")
    return 1 - _mse(held_out, positions) / labels.var()


def built_in_scores(held_out: HeldOut, results: Record, info: Record) -> dict[str, Statistic]:
    """Return the usual metrics among a task's results. They must not need scikit-learn.

    A custom task may mean something else by a name, so each has to give the task's value.
    """
    known: list[tuple[str, Statistic]] = [("accuracy", _accuracy), ("loss", _cross_entropy)]
    if not held_out.classes:
        known = [("r2", _r2), ("mse", _mse), ("loss", _mse)]
        known.append(("rmse", lambda *some: math.sqrt(_mse(*some))))
        known.append(("mae", lambda *some: np.abs(_errors(*some)).mean()))
        known.append(("loss", lambda *some: _mse(*some) / (info.get("label_std") or 1) ** 2))
    return {
        name: statistic
        for name, statistic in known
        if isinstance(results.get(name), float)
        for own in values_of({name: statistic}, held_out).values()
        if math.isclose(results[name], own, rel_tol=1e-4, abs_tol=1e-5)
    }


def values_of(statistics: dict[str, Statistic], held_out: HeldOut) -> Record:
    """Return those that are defined on all samples."""
    everyone = [np.arange(len(held_out.labels))]
    found = {name: next(_values(own, held_out, everyone)) for name, own in statistics.items()}
    return {name: float(value) for name, value in found.items() if not math.isnan(value)}


def _resamples(units: np.ndarray) -> Iterator[np.ndarray]:
    """Draw as many units as there are, with replacement, and yield their samples' positions."""
    random, count = np.random.RandomState(0), units.max() + 1  # NumPy never changes its stream.
    for _ in range(RESAMPLES):
        draws = np.bincount(random.randint(count, size=count), minlength=count)
        yield np.repeat(np.arange(len(units)), draws[units])


def _values(
    statistic: Statistic, held_out: HeldOut, resamples: Iterable[np.ndarray]
) -> Iterator[float]:
    for positions in resamples:
        try:
            yield statistic(held_out, positions)
        except Undefined:
            yield math.nan


def intervals(names: Sequence[str], held_out: HeldOut, results: Record) -> Record:
    """Return 95% percentile intervals over the groups, or else the samples.

    A metric that is undefined on many resamples gets none, which `undefined_metrics` says.
    """
    units = np.arange(len(held_out.labels))
    if all(held_out.groups):
        units = np.unique(np.array(held_out.groups, object), return_inverse=True)[1]
    statistics: dict[str, Statistic] = {name: partial(_score, name) for name in names}
    statistics |= {k: v for k, v in built_in_scores(held_out, results, {}).items() if k != "loss"}
    found, undefined = Record(), list(results.get("undefined_metrics", ()))
    for name, statistic in statistics.items():
        if results[name] is None or units.max() == 0:
            continue
        values = np.array(list(_values(statistic, held_out, _resamples(units))))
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
