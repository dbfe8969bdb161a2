"""Counts the classes of each split, and finds labels that cannot be right."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from everyrank.data.sources.causes import abridged
from everyrank.data.sources.settings import MISSING_MARKERS, SPLITS
from everyrank.utils.errors import DataError

Counts = dict[str, dict[str, int]]
"""The samples of each class, by split."""

NO_LABEL = -1
_MISSING = {"", *(marker.casefold() for marker in MISSING_MARKERS)}
_MISSING_AMONG_NUMBERS = {"none", "nil", "missing", "-", "--", "."}
_YES_AND_NO: tuple[tuple[str, str | None], ...]
_YES_AND_NO = (("true", None), ("yes", None), ("positive", None), ("1", "0"), ("1", "-1"))
_YES_AND_NO += (("y", "n"), ("t", "f"), ("pos", "neg"))
_MOST_CLASSES_PRINTED = 100
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
# Signs and decimal points mean something: -1 is not 1, A- is not A, and 1.5 is not 15.
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[-_.,/'\s]+(?=\w)|(?<=\d)[-_.,/'\s]+(?=[^\W\d_])")
_BETWEEN_LABELS = re.compile(r"\s*[|;]\s*|(?<!\d),\s*|,\s+")
_AT_THE_ENDS = "\0 .,;:!_'\"`()[]\u2018\u2019\u201c\u201d"


def class_place(name: str) -> tuple[float, str]:
    """Numbers sort by value, and before other names."""
    is_number = name.removeprefix("-").replace(".", "", 1).isdecimal()
    return (float(name) if is_number else float("inf"), name)


def in_class_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=class_place)


def class_counts(classes: Sequence[str] | None, labels: np.ndarray, chosen: np.ndarray) -> Counts:
    if not classes or (labels == NO_LABEL).all():
        return {}
    counts: Counts = {}
    for number in np.unique(chosen):
        of_split = labels[(chosen == number) & (labels != NO_LABEL) & (labels < len(classes))]
        counts[SPLITS[number]] = by_name = dict.fromkeys(map(str, classes), 0)
        for name, count in zip(classes, np.bincount(of_split), strict=False):
            by_name[str(name)] += int(count)
    return counts


def as_table(counts: Counts) -> str:
    names = list(next(iter(counts.values())))
    lines = [
        f"{len(names):,} class{'es' if names[1:] else ''}: {abridged(names, 10)}",
        "".join(f"{s:>12}" for s in counts),
    ]
    for name in names[:_MOST_CLASSES_PRINTED]:
        lines.append(
            "".join(f"{of_split[name]:>12,}" for of_split in counts.values()) + f"  {name}"
        )
    if names[_MOST_CLASSES_PRINTED:]:
        lines.append("  The other classes are in dataset.json, under class_counts.")
    return "\n".join(lines)


def _plain(name: str) -> str:
    text = unicodedata.normalize("NFKC", name).casefold()
    return _BETWEEN_WORDS.sub("", text.strip(_AT_THE_ENDS)) or text


def spelt_alike(names: Iterable[str]) -> list[str]:
    """Return each group of names that differ only in case, accent form or punctuation."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for name in names:
        spellings[_plain(name)].append(name)
    return [" and ".join(map(repr, same)) for same in spellings.values() if same[1:]]


def _quoted(names: Iterable[str]) -> str:
    return abridged((f"'{name}'" for name in names), 5)


def _unseen(counts: Counts) -> Iterable[str]:
    for split, of_split in counts.items():
        present = [name for name, count in of_split.items() if count]
        if unseen := [name for name in present if not counts["train"][name]]:
            share = "no class" if unseen == present else "not every class"
            yield (
                f"{share} of the {split} split occurs in training: "
                f"{sum(of_split[name] for name in unseen):,} samples are of {_quoted(unseen)}. "
                "Spell the labels alike in every split, or give those classes more samples."
            )


def _markers(names: list[str]) -> list[str]:
    markers = [name for name in names if name.strip().casefold() in _MISSING]
    words = [name for name in names if name not in markers and not _NUMBER.fullmatch(name)]
    if len(words) == 1 and len(names) > 2 and words[0].casefold() in _MISSING_AMONG_NUMBERS:
        markers += words
    return markers


def _lists_of_others(names: list[str]) -> list[str]:
    """`rust|mould` beside `rust` and `mould`. Words alone could be one name, as `fire truck` is."""
    known = set(names)
    parts = {name: set(_BETWEEN_LABELS.split(name)) for name in names}
    marked = [name for name in names if len(parts[name]) > 1 and parts[name] <= known]
    words = {name: frozenset(name.split()) for name in names}
    spaced = [name for name in names if len(words[name]) > 1 and words[name] <= known]
    in_two_orders = len({words[name] for name in spaced}) < len(spaced)
    is_common = len(spaced) > max(1, len(names) // 10)
    return list(dict.fromkeys(marked + (spaced if in_two_orders or is_common else [])))


def problems(counts: Counts) -> list[str]:
    """Return what makes these classes unfit for a classifier."""
    if not counts:
        return []
    names = [name for name in counts["train"] if any(part[name] for part in counts.values())]
    found = list(_unseen(counts))
    if len(names) == 1:
        found.append(f"every sample is of one class, '{names[0]}'. Check where the labels are.")
    if twins := spelt_alike(names):
        found.append(
            f"class names differ only in case, accent form or punctuation: {abridged(twins)}. "
            "Spell each class in one way."
        )
    if lists := _lists_of_others(names):
        found.append(
            f"the classes {_quoted(lists)} look like lists of several labels, and each would be a "
            "class of its own. Give each sample one class, or write a task for several."
        )
    if markers := _markers(names):
        found.append(
            f"the classes include {_quoted(markers)}, which marks a missing label. "
            "Label those samples, or remove them."
        )
    return found


def positive_class(counts: Counts, wanted: str | None, splits: Sequence[str]) -> str | None:
    """Of two classes, return the one that F1 is about. `splits` say which is the rarer."""
    names = list(counts.get("train", ()))
    plain = {name.strip().casefold().removesuffix(".0"): name for name in names}
    if wanted is not None:
        found = wanted if wanted in names else plain.get(wanted.casefold().removesuffix(".0"))
        if found is None or len(names) != 2:
            raise DataError(
                f"positive: '{wanted}' has to be one of two classes, and the classes are "
                f"{_quoted(names) or 'none'}. Correct it, or remove it."
            )
        return found
    if len(names) != 2:
        return None
    for yes, no in _YES_AND_NO:
        if yes in plain and no in (None, *plain):
            return plain[yes]
    return min(reversed(names), key=lambda n: sum(counts[s][n] for s in splits if s in counts))
