"""Fills in a table's missing numbers and one-hot encodes its categories.

Folds share one copy of the rows, so each fold's own encoding is applied as they are read.
"""

from collections import Counter
from typing import Any

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.utils.storage import Record

FLOAT64 = "features_float64"
"""A table has this beside `features` if float32 cannot tell some of its values apart."""


def features_of(sample: Sample) -> Any:
    """Return the features of a sample or a batch, in the higher precision if it has two."""
    return sample[FLOAT64] if FLOAT64 in sample else sample["features"]


class Encoding:
    def __init__(self, categories: dict[str, list[str]], fill: list[float]) -> None:
        self.categories, self.fill = categories, np.array(fill)
        pairs = [(name, value) for name, values in categories.items() for value in values]
        self._places = {pair: place for place, pair in enumerate(pairs, len(fill))}
        self.unseen: Counter[str] = Counter()
        """By column, how many rows so far had a value that is none of its categories."""

    def as_record(self) -> Record:
        return {"categories": self.categories, "fill": self.fill.tolist()}

    def __call__(self, sample: Sample) -> Sample:
        encoded, ones = dict(sample), []
        for pair in zip(self.categories, encoded.pop("categories"), strict=True):
            if pair in self._places:
                ones.append(self._places[pair])
            else:
                self.unseen[pair[0]] += 1
        for field in encoded.keys() & {"features", FLOAT64}:
            given = sample[field]
            encoded[field] = features = np.zeros(len(given) + len(self._places), given.dtype)
            features[: len(given)] = np.where(np.isnan(given), self.fill, given)
            features[ones] = 1
        return encoded
