"""Which way a metric is better, as far as its name says."""

_LOWER = {"loss", "perplexity", "error", "rmse", "mse", "mae", "nll", "wer", "cer", "fid"}
_HIGHER = {"accuracy", "r2", "reward", "f1", "auc", "precision", "recall", "iou", "dice", "bleu"}


def direction(metric: str) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if the name's last word does not say."""
    word = metric.rpartition("_")[2].lower()
    return (word in _HIGHER) - (word in _LOWER)
