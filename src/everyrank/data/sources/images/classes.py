"""Reads the classes of images from the names of their folders."""

import itertools
from collections import defaultdict

from everyrank.data.sources.named_splits import NamedSplits, Place, folders_of
from everyrank.utils.errors import BadFile

_CONTAINERS = {"images", "image", "imgs", "img", "pictures", "photos", "data"}
_OR_LABELS = "or name a table of classes with  labels: labels.csv"


class ClassFolders:
    """A file's class is its first folder that is neither a split nor common to all files."""

    def __init__(self, names: list[str]) -> None:
        own = NamedSplits(names)
        # `train`, full of images, beside `bus` and `car` is a class.
        holding_images = {place for name in names for place in folders_of(name)[-1:]}
        splits = own.places.keys() - (set() if own.are_paired else holding_images)
        self._depths_of_splits = {depth for depth, _ in splits}
        folders = {name: [p for p in folders_of(name) if p not in splits] for name in names}
        in_splits = [name for name in names if not splits.isdisjoint(folders_of(name))]
        nested = [[part for _, part in folders[name]] for name in in_splits or names]
        nested = [parts for parts in nested if parts] or [[""]]
        levels = zip(*nested, strict=False)
        shared = list(itertools.takewhile(lambda level: len(set(level)) == 1, levels))
        common = min(len(shared), max(map(len, nested)) - 1)
        self._folders = {name: places[common:] for name, places in folders.items()}
        in_training = (places for name, places in self._folders.items() if own.of(name) == "train")
        self._trained = {places[0][1] for places in in_training if places}

    def of(self, name: str) -> str:
        if not self._folders[name]:
            raise BadFile(f"is in no class folder; move it into its class's folder, {_OR_LABELS}")
        depth, folder = self._folders[name][0]
        if depth in self._depths_of_splits:
            raise BadFile(
                f"is in '{folder}', which stands beside a split's folder and is none itself; "
                "move it into a split, or out of the source"
            )
        if len(self._trained) > 1 and folder.lower() in _CONTAINERS - self._trained:
            raise BadFile(
                f"is in '{folder}', which is no class of the training split; move it into its "
                f"class's folder, {_OR_LABELS}"
            )
        return folder

    def below_every_class(self) -> list[str]:
        """Return the folders that all classes have. They may be the classes that were meant."""
        inner: dict[Place, set[str]] = defaultdict(set)
        for places in filter(None, self._folders.values()):
            inner[places[0]].update(part for _, part in places[1:2])
        return sorted(set.intersection(*inner.values())) if len(inner) > 1 else []
