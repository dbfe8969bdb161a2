"""The built-in rewards, and the weighted sum of all that an experiment names."""

import math
import re

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Mean
from everyrank.tasks.grpo.custom_rewards import CustomReward, Group
from everyrank.tasks.grpo.settings import GrpoModel
from everyrank.tasks.language import answers
from everyrank.tasks.language.accuracy import accuracy_reward
from everyrank.utils.errors import DataError
from everyrank.utils.findings.training import ADVICE
from everyrank.utils.user_code import is_user_code

accuracy = accuracy_reward
Scores = dict[str, list[float | None]]
"""Each reward's score of each completion, or None where it does not apply."""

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


def reference_answer(sample: Sample) -> str:
    if "answer" not in sample:
        raise DataError(
            "the reward accuracy needs answers, and these prompts have none. Name their field "
            "with the dataset's key  answer: , or choose other model.rewards."
        )
    return str(sample["answer"])


class Rewards:
    def __init__(self, settings: GrpoModel, stall_timeout: float = 600) -> None:
        self._weights, self._longest = settings.rewards, settings.max_new_tokens
        self._columns = settings.reward_columns()
        seconds = settings.reward_timeout or stall_timeout / 2
        self._custom = {
            name: CustomReward(name, seconds, settings.reward_messages)
            for name in filter(is_user_code, self._weights)
        }

    def review(self, split: ShardDataset) -> None:
        sample = split[0]
        if "accuracy" in self._weights:
            reference_answer(sample)
        for name, reward in self._custom.items():
            if reward.takes_answer(sample) and "answer" not in sample:
                ADVICE.report(
                    f"the prompts have no answers, so the reward {name} gets None for its answer"
                )

    def _built_in(self, name: str, sample: Sample, text: str, tokens: list[int]) -> float:
        if name == "accuracy":
            return accuracy(text, reference_answer(sample))
        if name == "format":
            return float(answers.marked(text) is not None)
        return steps_reward(text) if name == "steps" else -len(tokens) / self._longest

    def _of_group(self, name: str, group: Group) -> list[float | None]:
        if name in self._custom:
            return self._custom[name].scores(group)
        pairs = zip(group.texts, group.tokens, strict=True)
        return [self._built_in(name, group.sample, text, tokens) for text, tokens in pairs]

    def scores(self, groups: list[Group]) -> Scores:
        return {
            name: [score for group in groups for score in self._of_group(name, group)]
            for name in self._weights
        }

    def totals(self, scores: Scores) -> list[float]:
        """As in TRL, a completion to which no reward applies has none, and so gets NaN."""
        weights, totals = [self._weights[name] for name in scores], []
        for own in zip(*scores.values(), strict=True):
            terms = [w * score for w, score in zip(weights, own, strict=True) if score is not None]
            totals.append(math.fsum(terms) if terms else math.nan)
        return totals

    def means(self, scores: Scores) -> dict[str, Mean]:
        """Return a column for each reward, without its weight."""
        applied = {name: [s for s in scores[name] if s is not None] for name in scores}
        return {
            self._columns[name]: Mean(math.fsum(values), len(values))
            for name, values in applied.items()
            if values
        }
