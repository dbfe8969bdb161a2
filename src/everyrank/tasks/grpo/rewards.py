"""Scores a completion against its reference answer."""

import math
import re
from collections.abc import Callable

from everyrank.tasks.grpo.settings import GrpoModel
from everyrank.tasks.language import answers
from everyrank.tasks.language.accuracy import accuracy_reward
from everyrank.utils.errors import TrainingError
from everyrank.utils.user_code import is_user_code, load_reference

accuracy = accuracy_reward

_STEPS_FOR_FULL_MARKS = 3
_SENTENCE_END = re.compile(r"(?<=[.!?])\s")
_LABEL = re.compile(r"[\s*#]*(?:step\s*\d+[.:)*]*|\d+[.)](?=\s))", re.IGNORECASE)
_CALCULATION = re.compile(r"[\w)}%]\s*(?:[-+*/^x\u00d7\u00f7]|\\[a-z]+)[^=]*\d[^=]*=\s*[^\s=]")
_LONGEST_STEP = 300


def steps_reward(completion: str) -> float:
    """Return a third for each different calculation or numbered step, up to 1."""
    steps = set()
    for line in completion.splitlines():
        if (label := _LABEL.match(line)) and len(line[label.end() :].split()) >= 3:
            steps.add(line[label.end() :])
            continue
        sentences = _SENTENCE_END.split(line[label.end() if label else 0 :])
        steps |= {s for s in sentences if _CALCULATION.search(s[-_LONGEST_STEP:])}
    different = {"".join(step.casefold().split()).rstrip(".") for step in steps}
    return min(1.0, len(different) / _STEPS_FOR_FULL_MARKS)


class Rewards:
    def __init__(self, settings: GrpoModel) -> None:
        self._weights, self._longest = settings.rewards, settings.max_new_tokens
        self._own: dict[str, Callable[[str, str, str], float]] = {
            name: load_reference(name) for name in self._weights if is_user_code(name)
        }

    def total(self, question: str, completion: str, answer: str, tokens: int) -> float:
        scores = {
            "accuracy": accuracy(completion, answer),
            "format": float(answers.marked(completion) is not None),
            "steps": steps_reward(completion),
            "length": -tokens / self._longest,
        }
        for name, function in self._own.items():
            scores[name] = function(question, completion, answer)
            if not hasattr(scores[name], "__float__") or not math.isfinite(scores[name]):
                raise TrainingError(f"{name} returned {scores[name]!r}. Return a finite number.")
        return math.fsum(weight * float(scores[name]) for name, weight in self._weights.items())
