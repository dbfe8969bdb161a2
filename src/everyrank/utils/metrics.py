"""What a metric's name says: which way it is better, and whether it is for regression."""

import re
from typing import Any

_LOWER = {"loss", "perplexity", "error", "rmse", "mse", "mae", "nll", "wer", "cer", "fid"}
_LOWER |= {"jsd"}
_HIGHER = {"accuracy", "r2", "reward", "f1", "auc", "precision", "recall", "iou", "dice", "bleu"}
_HIGHER |= {"miou", "consonance", "acc", "acc1", "acc5", "auroc", "psnr", "ssim", "mcc", "map"}
# The names of scikit-learn's scorers that end in another word. Higher is better for every one.
_SCORER = re.compile(
    r"(^|_)((f1|precision|recall|jaccard)_(macro|micro|weighted|samples)|jaccard|"
    r"roc_auc_ov[ro](_weighted)?|matthews_corrcoef|explained_variance|positive_likelihood_ratio|"
    r"neg_\w*(error|deviance|log_loss|brier_score|likelihood_ratio)|d2_\w+_score|"
    r"(mutual_info|rand|completeness|homogeneity|v_measure|fowlkes_mallows)_score)$"
)
_OF_REGRESSION = re.compile(
    r"r2|explained_variance|d2_absolute_error_score|neg_\w*(error|deviance)"
)


def direction(metric: str) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if the name does not say."""
    word = metric.removesuffix("_score").rpartition("_")[2].lower()
    return 1 if _SCORER.search(metric) else (word in _HIGHER) - (word in _LOWER)


def baseline_name(score: str) -> str:
    """The baseline of `test_loss` is `baseline_loss`. Other splits keep their names."""
    return f"baseline_{score.removeprefix('test_')}"


def with_prefix(results: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Name an evaluation's results after their split, as in `test_loss`, and its baselines too."""
    return {
        baseline_name(prefix + name.removeprefix("baseline_"))
        if name.startswith("baseline_")
        else prefix + name: value
        for name, value in results.items()
    }


def is_regression_scorer(name: str) -> bool:
    return bool(_OF_REGRESSION.fullmatch(name))
