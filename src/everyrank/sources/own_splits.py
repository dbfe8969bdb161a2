"""Finds the folders and files by whose names a source marks its own splits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?=set|data|[^a-z]|$)")

Place = tuple[int, str]
"""A folder's depth below the source, and its name."""


def split_named(word: str) -> str | None:
    return _WORDS.get(word.lower())


def folders_of(name: str) -> list[Place]:
    return list(enumerate(name.split("/")[:-1]))


class OwnSplits:
    """A name such as `seg_train` counts only beside its like, `seg_test`. `test_tubes` does not."""

    def __init__(self, names: Iterable[str], by_file_name: bool = False) -> None:
        self._by_file_name = by_file_name
        alike: dict[tuple[int, str, str], dict[Place, str]] = defaultdict(dict)
        for depth, part in {place for name in names for place in self._places_of(name)}:
            if word := _WORD.search(text := part.lower()):
                pattern = (depth, text[: word.start()], text[word.end() :])
                alike[pattern][depth, part] = _WORDS[word[1]]
        paired = [pattern for pattern, group in alike.items() if len(set(group.values())) > 1]
        # A bare `valid` counts too, unless the splits have shown themselves at another depth.
        bare = [(depth, "", "") for depth, _, _ in paired or alike]
        self.are_paired = bool(paired)
        self.places = {place: split for key in paired + bare for place, split in alike[key].items()}

    def _places_of(self, name: str) -> list[Place]:
        folders = folders_of(name)
        own = [(len(folders), PurePosixPath(name).stem)] if self._by_file_name else []
        return own + folders

    def of(self, name: str) -> str | None:
        return next(filter(None, map(self.places.get, self._places_of(name))), None)
