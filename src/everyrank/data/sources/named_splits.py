"""Finds the folders and files by whose names a source marks its own splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import PurePosixPath

from everyrank.utils.compression import plain_name

_EVALUATION = "evaluation"  # The test split, unless there is another.
_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "devel": "validation",
    "development": "validation",
    "eval": _EVALUATION,
    "evaluation": _EVALUATION,
    "holdout": _EVALUATION,
    "heldout": _EVALUATION,
    "test": "test",
    "testing": "test",
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?=set|data|[^a-z]|$)")
_FILLERS = ("", "set", "data", "dataset", "split")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
# As in train2017, train-003 and the Hugging Face Hub's train-00000-of-00002-a09b74b3ef9c3b56.
_NUMBERING = re.compile(r"[-_. ]?\d+(-of-\d+(-[0-9a-f]+)?)?")

Place = tuple[int, str]
"""A folder's depth below the source, and its name."""


def split_named(word: str) -> str | None:
    split = _WORDS.get(word.strip().lower())
    return "test" if split == _EVALUATION else split


def folders_of(name: str) -> list[Place]:
    return list(enumerate(name.split("/")[:-1]))


def without_split_words(name: str) -> str:
    return _WORD.sub("", _HUMP.sub("_", name).lower())


def _words_in(part: str) -> Iterator[tuple[str, str, str]]:
    """Yield each split that a name mentions, with what stands before and after the word."""
    for word in _WORD.finditer(text := _HUMP.sub("_", part).lower()):
        yield text[: word.start()], _WORDS[word[1]], _NUMBERING.sub("", text[word.end() :])


def split_mentioned(name: str) -> str | None:
    """Return the split of the last word in a name that is a split's."""
    splits = [split for _, split, _ in _words_in(name)]
    return split_named(splits[-1]) if splits else None


class NamedSplits:
    """A name such as `seg_train` counts only beside its like, `seg_test`. `test_tubes` does not.

    With `by_file_name`, the names of files count too, and need not be alike. Without a training
    file, a word in the middle of a name, as in `blood_test_results`, does not.
    """

    def __init__(self, names: Iterable[str], by_file_name: bool = False) -> None:
        self._by_file_name = by_file_name
        names = list(names)
        places = sorted({place for name in names for place in self._places_of(name)})
        # Alone, a folder called test counts only where the source first branches: deeper down,
        # as in docs/api/testing/, it is a subject.
        levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
        top = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        alike: dict[tuple[int, str, str], dict[Place, str]] = defaultdict(dict)
        mentioned: dict[Place, set[str]] = defaultdict(set)
        parts, stray = {part.lower() for _, part in places}, set[Place]()
        for depth, part in places:
            for before, split, after in _words_in(part):
                if split == "validation" and f"{before}invalid{after}" in parts:
                    continue  # These are two classes.
                if split != "train" and before and after.strip("-_. ") not in _FILLERS:
                    stray.add((depth, part))
                alike[depth, before, after][depth, part] = split
                mentioned[depth, part].add(split)
        paired = [group for group in alike.values() if len(set(group.values())) > 1]
        self.are_paired = bool(paired)
        # Beside train and test, test_hard is held out too.
        depths = {depth for group in paired for depth, _ in group}
        if by_file_name and not paired:
            depths = {depth for depth, _ in mentioned}
            if {"train"} not in mentioned.values():
                mentioned = {p: splits for p, splits in mentioned.items() if p not in stray}
        self.places = {
            (depth, part): min(splits)
            for (depth, part), splits in mentioned.items()
            if len(splits) == 1
            and (depth in depths or (not paired and depth <= top and part.lower() in _WORDS))
        }
        for group in paired:
            self.places |= group
        self._either = {place for place, split in self.places.items() if split == _EVALUATION}
        evaluation = "validation" if "test" in self.places.values() else "test"
        self.places = {
            place: evaluation if split == _EVALUATION else split
            for place, split in self.places.items()
        }

    def _places_of(self, name: str) -> list[Place]:
        folders = folders_of(name)
        own = [(len(folders), PurePosixPath(name).stem)] if self._by_file_name else []
        return own + folders

    def of(self, name: str) -> str | None:
        """A file called holdout is what its folder says, if that is a held-out split's too."""
        places = [place for place in self._places_of(name) if place in self.places]
        plain = [self.places[place] for place in places if place not in self._either]
        if places and places[0] in self._either and plain and plain[0] != "train":
            return plain[0]
        return self.places[places[0]] if places else None


def splits_of_files(names: Iterable[str]) -> dict[str, str | None]:
    """For files of many samples each. Beside `test.csv` alone, `data.csv` is for training."""
    plain = {name: plain_name(name) for name in names}
    own = NamedSplits(plain.values(), by_file_name=True)
    splits = {name: own.of(plain[name]) for name in plain}
    named = set(splits.values()) - {None}
    held_out_by_name = {splits[name] for name in plain if _is_bare(plain[name])} - {None, "train"}
    if held_out_by_name and "train" not in named:
        return {name: split or "train" for name, split in splits.items()}
    return splits


def _is_bare(name: str) -> bool:
    parts = PurePosixPath(name).with_suffix("").parts
    return any(_NUMBERING.sub("", part.lower()) in _WORDS for part in parts)
