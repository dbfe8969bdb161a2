"""Scores a completion against its reference answer."""

import math
import re
from collections.abc import Callable
from fractions import Fraction

from everyrank.errors import TrainingError
from everyrank.own_code import is_own, load_reference
from everyrank.tasks.grpo.settings import GrpoModel

# A minus is a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-)?\$?"
    r"(?P<digits>(\d{1,3}(,\d{3})+(?!\d)|\d{1,100})(\.\d{1,100})?|(?<![\w.])\.\d{1,100})"
    r"(/(?P<divisor>[1-9]\d{0,99}))?",
    re.ASCII,
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_SPELLINGS = (("{,}", ","), ("\\,", ""), ("\\!", ""), ("\\$", "$"), ("\u2212", "-"), ("$-", "-"))


def _numbers(text: str) -> list[Fraction]:
    return [
        Fraction(match["digits"].replace(",", ""))
        / int(match["divisor"] or 1)
        * (-1 if match["minus"] else 1)
        for match in _NUMBER.finditer(text)
    ]


def _tidied(text: str) -> str:
    text = _FRACTION.sub(r"\1/\2", text.rpartition("</think>")[2])
    for spelling, plain in _SPELLINGS:
        text = text.replace(spelling, plain)
    return text


def marked_number(text: str) -> Fraction | None:
    """Return the first number in the last `\\boxed{}`, or else after the last `####`."""
    text = _tidied(text)
    for marked in (*_BOXED.findall(text)[-1:], *text.split("####")[1:][-1:]):
        if numbers := _numbers(marked):
            return numbers[0]
    return None


def final_number(text: str) -> Fraction | None:
    """Return the marked answer, or else the last number."""
    marked = marked_number(text)
    return marked if marked is not None else next(reversed(_numbers(_tidied(text))), None)


def accuracy(completion: str, answer: str) -> float:
    """A reference without a number has to be the completion's last words."""
    if (expected := final_number(answer)) is not None:
        return float(final_number(completion) == expected)
    said, wanted = (re.findall(r"\w+", text.casefold()) for text in (completion, answer))
    return float(bool(wanted) and said[-len(wanted) :] == wanted)


class Rewards:
    def __init__(self, settings: GrpoModel) -> None:
        self._weights, self._longest = settings.rewards, settings.max_new_tokens
        self._own: dict[str, Callable[[str, str, str], float]] = {
            name: load_reference(name) for name in self._weights if is_own(name)
        }

    def total(self, question: str, completion: str, answer: str, tokens: int) -> float:
        scores = {
            "accuracy": accuracy(completion, answer),
            "format": float(marked_number(completion) is not None),
            "length": -tokens / self._longest,
        }
        for name, function in self._own.items():
            scores[name] = function(question, completion, answer)
            if not hasattr(scores[name], "__float__") or not math.isfinite(scores[name]):
                raise TrainingError(f"{name} returned {scores[name]!r}. Return a finite number.")
        return math.fsum(weight * float(scores[name]) for name, weight in self._weights.items())
