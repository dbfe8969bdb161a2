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
MEAN_METRIC = Code(
    "mean_metric",
    "error",
    "The same for a metric of `loss` or `evaluate`, which would be divided a second time.",
    is_guess=True,
    raises=TrainingError,
)
BARE_SUM = Code(
    "bare_sum",
    "error",
    "The task's `count` is not its rows, and `evaluate` returns a metric without its divisor.",
    is_guess=True,
    raises=TrainingError,
)
DIVIDED_BY_COUNT = Code(
    "divided_by_count",
    "warning",
    "The same for a metric of `Loss`, in a task without an `evaluate` of its own.",
    is_guess=True,
)
SUMS_NOT_TRIED = Code(
    "sums_not_tried",
    "note",
    "The task failed on doubled rows, so nothing shows that it returns sums.",
)
BELOW_BASELINE = Code(
    "below_baseline",
    "warning",
    "The run's main held-out score is no better than that of the trivial predictor.",
    is_guess=True,
)
NEAR_BASELINE = Code(
    "near_baseline",
    "note",
    "That score is better, but its 95% interval includes the trivial predictor's.",
)
TRAINED_ON_LEFT_OUT = Code(
    "trained_on_left_out",
    "note",
    "The run, or one that it builds on, trained on some held-out samples. They are not scored.",
)
TOO_FEW_UNSEEN = Code(
    "too_few_unseen",
    "error",
    "Without them, under 5% of the samples remain, or under 20 and less than half.",
)
TRAINING_UNKNOWN = Code(
    "training_unknown",
    "warning",
    "A run of an earlier release has no record of its training samples, so none can be left out.",
    is_guess=True,
)
NO_BEST = Code(
    "no_best", "warning", "The metric in `best_by` never had a value, so no weights were chosen."
)
COMPARISON = Code(
    "comparison",
    "warning",
    "The runs of a comparison differ in their data, some lack a result or a metric, or no score "
    "can choose among them.",
    is_guess=True,
)
UNMATCHABLE_ANSWERS = Code(
    "unmatchable_answers",
    "error",
    "GRPO would train on reference answers that no completion can match, not even their own text.",
    is_guess=True,
)
UNDEFINED_METRIC = Code(
    "undefined_metric",
    "warning",
    "One of `metrics` has no value on a held-out split, as `roc_auc` has none with one class.",
)
NO_INTERVAL = Code(
    "no_interval",
    "note",
    "A metric is undefined on too many bootstrap resamples to get an interval.",
)
NO_GRADIENT = Code("no_gradient", "warning", "No step had a gradient, so nothing was learnt.")
ACCURACY_FELL = Code(
    "accuracy_fell",
    "warning",
    "A language model's held-out accuracy ended below its 95% interval from before training.",
)
ANSWERS_CUT_OFF = Code(
    "answers_cut_off",
    "warning",
    "Over a tenth of the held-out answers were cut off, and scored as they were.",
    is_guess=True,
)
SPECIAL_STRINGS = Code(
    "special_strings",
    "warning",
    "Over 1% of the documents have special tokens inside, which are read as ordinary text.",
    is_guess=True,
)
SAMPLES_NOT_WHOLE = Code(
    "samples_not_whole",
    "note",
    "Chats or prompts were left out or cut as the study asks, or have a part that is not scored.",
)
ADVICE = Code(
    "advice",
    "note",
    "A hint that leaves the numbers right: idle ranks, a key without effect, or a task's `advise`.",
)
NOT_FINITE = Code(
    "not_finite", "warning", "Predictions or held-out scores are not finite: the run has diverged."
)
CODE_CHANGED = Code(
    "code_changed", "warning", "A run is loaded with task code that has changed since its training."
)
OUTPUT_OUT_OF_DATE = Code(
    "output_out_of_date",
    "note",
    "A table or a run's predictions file is not as the runs left it, and cannot be made again.",
)
OTHER = Code(
    "other",
    "warning",
    "A warning from your own task or dataset kind, or one that an earlier release stored.",
)
