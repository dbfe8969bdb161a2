"""What a metric's name says: its split, whether it is a score, and which way is better."""

from collections.abc import Iterable

from everyrank.utils.metrics import baseline_name, direction

_BOOKKEEPING: tuple[str, ...] = (
    "_samples",
    "_count",
    "parameters",
    "steps",
    "_step",
    "_ci_low",
    "_ci_high",
)
_BOOKKEEPING += ("_trained_on", "_cut_off")
_OTHER_WEIGHTS = ("best_", "ema_")


def is_bookkeeping(metric: str) -> bool:
    return metric.endswith(_BOOKKEEPING) or metric == "stopped_early"


def is_score(metric: str) -> bool:
    """Is it a measure of weights that the run kept, and not a count or a speed?"""
    is_on_split = metric.startswith(("best_test_", "best_validation_"))
    is_of_others = (
        metric.startswith(("initial_", "baseline_", "whole_", "best_")) and not is_on_split
    )
    return not (is_bookkeeping(metric) or is_of_others or metric.endswith("_per_s"))


def baseline_of(metric: str) -> str:
    """Return the name of the trivial predictor's score, which is the same for any weights."""
    return baseline_name(metric.removeprefix("best_").removeprefix("ema_"))


def of_split(names: Iterable[str], split: str) -> list[str]:
    return [name for name in names if name.startswith(f"{split}_") and is_score(name)]


def headline(names: Iterable[str]) -> list[str]:
    """Return the scores to report: those on test, or else on the best split that there is."""
    known = list(names)
    final = of_split(known, "test") or of_split(known, "validation") or of_split(known, "train")
    return final + of_other_weights(known, final)


def of_other_weights(names: Iterable[str], scores: list[str]) -> list[str]:
    """Return those of the scores that the best and the averaged weights have too."""
    known = set(names)
    return [kept + name for kept in _OTHER_WEIGHTS for name in scores if kept + name in known]


def to_choose_by(names: Iterable[str], split: str) -> str | None:
    """Return the split's loss, as `keep_best` uses, or else its first score with a direction."""
    scores = [name for name in of_split(names, split) if direction(name)]
    return f"{split}_loss" if f"{split}_loss" in scores else next(iter(scores), None)


def in_words(metric: str) -> str:
    return metric.replace("_", " ")
