"""Training and scoring."""

from everyrank.utils.errors import TrainingError
from everyrank.utils.findings.base import Code

MEAN_LOSS = Code(
    "mean_loss",
    "error",
    "The loss does not grow when its rows are doubled, so it seems to be a mean and not a sum.",
    is_guess=True,
    raises=TrainingError,
)
OTHER = Code(
    "other",
    "warning",
    "A warning from your own task or dataset kind, or one that an earlier release stored.",
)
