"""Whether completions give their reference answers."""

from functools import lru_cache
from typing import Any

from scipy import stats

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.causes import abridged
from everyrank.tasks.base import Mean
from everyrank.tasks.language import answers, equivalence
from everyrank.utils.findings.base import Code
from everyrank.utils.findings.training import ACCURACY_FELL, ANSWERS_CUT_OFF

_DENIALS = {"not", "t", "never", "or", "nor"}  # The t is that of isn't.
_EXAMPLES_KEPT = 8
_CHARACTERS_SHOWN = 60
_LARGEST_SHARE_CUT_OFF = 0.1


def accuracy_reward(completion: str, answer: str) -> float:
    """Return 1 if the completion's final answer is equivalent to the reference's, and else 0."""
    expected = answers.of_reference(str(answer))
    readings = answers.of_completion(completion, equivalence.as_number(expected) is not None)
    if any(equivalence.same(reading, expected) for reading in readings):
        return 1.0
    # A reference in words may also be the last words of a completion that marks no answer.
    if (words := equivalence.as_words(expected)) and answers.marked(completion) is None:
        said = answers.last_words(completion)
        is_denied = _DENIALS.intersection(said[: -len(words)][-1:])
        return float(said[-len(words) :] == words and not is_denied)
    return 0.0


@lru_cache(maxsize=100_000)
def _matches_itself(reference: str) -> bool:
    """Whether a model that gave just this answer, in a box, would get the reward."""
    boxed = reference if answers.marked(reference) else f"\\boxed{{{reference}}}"
    return bool(accuracy_reward(boxed, reference))


def review_references(splits: dict[str, ShardDataset], code: Code) -> None:
    for name, split in splits.items():
        if odd := [s["answer"] for s in split if not _matches_itself(s["answer"])]:
            code.report(
                f"{len(odd):,} of {len(split):,} {name} references do not match themselves, such "
                f"as {abridged(repr(answer[:_CHARACTERS_SHOWN]) for answer in odd)}, so accuracy "
                "leaves them out. Give each as a bare answer or mark it with \\boxed{} or ####."
            )


def score(samples: list[Sample], completions: list[str], ended: list[bool]) -> dict[str, Any]:
    examples: list[dict[str, Any]] = [
        {key: sample[key] for key in ("question", "answer")}
        | {"completion": text, "correct": bool(accuracy_reward(text, sample["answer"]))}
        for sample, text in zip(samples, completions, strict=True)
        if _matches_itself(sample["answer"])
    ]
    correct = sum(example["correct"] for example in examples)
    return {"accuracy": Mean(correct, len(examples)), "examples": examples} | {
        "cut_off": Mean(ended.count(False), len(ended))
    }


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    low, high = stats.binomtest(round(share * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


def with_few_examples(results: dict[str, Any]) -> dict[str, Any]:
    examples = results["examples"][:: max(1, len(results["examples"]) // _EXAMPLES_KEPT)]
    return results | {"examples": examples[:_EXAMPLES_KEPT]}


def with_interval(results: dict[str, Any]) -> dict[str, Any]:
    """Also thin out the examples."""
    if not results["examples"]:
        return results
    low, high = wilson_interval(results["accuracy"], len(results["examples"]))
    return with_few_examples(results) | {"accuracy_ci_low": low, "accuracy_ci_high": high}


def review_evaluations(evaluations: list[dict[str, Any]], advice: str) -> None:
    """`advice` is for an accuracy that has fallen."""
    for split in ("validation", "test") if evaluations else ():
        first, last, key = evaluations[0], evaluations[-1], f"{split}_accuracy"
        if key in first and key in last and last[key] < first[f"{key}_ci_low"]:
            ACCURACY_FELL.report(
                f"{key} fell from {first[key]:.3f} to {last[key]:.3f}, below its starting 95% "
                f"interval of {first[f'{key}_ci_low']:.3f} to {first[f'{key}_ci_high']:.3f}. "
                f"{advice}"
            )
        if (share := last.get(f"{split}_cut_off", 0)) > _LARGEST_SHARE_CUT_OFF:
            ANSWERS_CUT_OFF.report(
                f"{share:.0%} of the {split} answers were cut off. Raise model.max_new_tokens."
            )
