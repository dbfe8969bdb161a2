"""What a metric's name says: its split, whether it is a score, and which way is better."""

from collections.abc import Iterable

from everyrank.metric_names import direction

_BOOKKEEPING = ("_samples", "_count", "parameters", "steps", "_step", "_ci_low", "_ci_high")


def is_bookkeeping(metric: str) -> bool:
    return metric.endswith(_BOOKKEEPING)


def is_score(metric: str) -> bool:
    """Is it a measure of the final model, and not a count, a speed or an earlier evaluation?"""
    is_earlier = metric.startswith(("initial_", "best_"))
    return not (is_bookkeeping(metric) or is_earlier or metric.endswith("_per_s"))


def of_split(names: Iterable[str], split: str) -> list[str]:
    return [name for name in names if name.startswith(f"{split}_") and is_score(name)]


def headline(names: Iterable[str]) -> list[str]:
    """Return the scores to report: those on test, or else on the best split that there is."""
    known = list(names)
    return of_split(known, "test") or of_split(known, "validation") or of_split(known, "train")


def to_choose_by(names: Iterable[str], split: str) -> str | None:
    """Return the split's loss, as `keep_best` uses, or else its first score with a direction."""
    scores = [name for name in of_split(names, split) if direction(name)]
    return f"{split}_loss" if f"{split}_loss" in scores else next(iter(scores), None)


def in_words(metric: str) -> str:
    return metric.replace("_", " ")
