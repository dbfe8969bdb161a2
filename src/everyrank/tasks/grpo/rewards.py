"""Scores a completion against its reference answer."""

import math
import re
from collections.abc import Callable

from everyrank.errors import TrainingError
from everyrank.own_code import is_own, load_reference
from everyrank.progress import warn
from everyrank.shards.reader import ShardDataset
from everyrank.sources.causes import some
from everyrank.tasks.grpo import answers, equivalence
from everyrank.tasks.grpo.settings import GrpoModel

_CHARACTERS_SHOWN = 60


def accuracy_reward(completion: str, answer: str) -> float:
    """Return 1 if the completion's final answer is equivalent to the reference's, and else 0."""
    expected = answers.of_reference(str(answer))
    readings = answers.of_completion(completion, equivalence.as_number(expected) is not None)
    if any(equivalence.same(reading, expected) for reading in readings):
        return 1.0
    # A reference in words may also be the last words of a completion that marks no answer.
    if (words := equivalence.as_words(expected)) and answers.marked(completion) is None:
        return float(re.findall(r"\w+", completion.casefold())[-len(words) :] == words)
    return 0.0


accuracy = accuracy_reward


def _matches_itself(reference: str) -> bool:
    """Whether a model that gave just this answer, in a box, would get the reward."""
    boxed = reference if answers.marked(reference) else f"\\boxed{{{reference}}}"
    return bool(accuracy_reward(boxed, reference))


def review_references(splits: dict[str, ShardDataset]) -> None:
    for name, split in splits.items():
        if odd := [s["answer"] for s in split if not _matches_itself(s["answer"])]:
            warn(
                f"{len(odd):,} of {len(split):,} {name} references do not match themselves, such "
                f"as {some(repr(answer[:_CHARACTERS_SHOWN]) for answer in odd)}. Give each as a "
                "bare answer or mark it with \\boxed{} or ####, or write a reward of your own."
            )


class Rewards:
    def __init__(self, settings: GrpoModel) -> None:
        self._weights, self._longest = settings.rewards, settings.max_new_tokens
        self._own: dict[str, Callable[[str, str, str], float]] = {
            name: load_reference(name) for name in self._weights if is_own(name)
        }

    def total(self, question: str, completion: str, answer: str, tokens: int) -> float:
        scores = {
            "accuracy": accuracy(completion, answer),
            "format": float(answers.marked(completion) is not None),
            "length": -tokens / self._longest,
        }
        for name, function in self._own.items():
            scores[name] = function(question, completion, answer)
            if not hasattr(scores[name], "__float__") or not math.isfinite(scores[name]):
                raise TrainingError(f"{name} returned {scores[name]!r}. Return a finite number.")
        return math.fsum(weight * float(scores[name]) for name, weight in self._weights.items())
