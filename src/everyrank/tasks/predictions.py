"""What a classifier's or a regressor's `evaluate` returns, for metrics of the whole set."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Predictions:
    """A batch's true labels, with either its `logits` or its `values`, one for each sample.

    Return it from `Task.evaluate`, under any key. The run then has `metrics`, bootstrap intervals,
    `test_predictions.csv` and their figures in the report.
    """

    labels: Tensor
    """Class numbers, or the numbers to predict."""
    logits: Tensor | None = None
    """Samples by classes. One logit for each sample is that of the second of two classes."""
    values: Tensor | None = None
    """A regressor's predictions, in the unit of the labels."""
