"""Fills in missing numbers and one-hot encodes categories, by the training split alone."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.labels import in_class_order, spelt_alike
from everyrank.data.sources.table.columns import Columns
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.survey import MOST_CLASSES
from everyrank.utils.errors import DataError


def _refuse_many(dataset: Table, name: str, values: int) -> None:
    if values > MOST_CLASSES:
        raise DataError(
            f"{dataset.source}: the column '{name}' has more than {MOST_CLASSES:,} "
            "different values. Move it from categories: to ignore:"
        )


def fit_encoding(train: Iterable[Sample], columns: Columns, dataset: Table) -> "Encoding":
    seen: dict[str, set[str]] = {name: set() for name in columns.categories}
    # Only a median needs every value in memory.
    kept, rows = array("f"), 0
    totals, counts = np.zeros((2, len(columns.numbers)))
    for sample in train:
        rows += 1
        totals += np.nan_to_num(sample["features"])
        counts += ~np.isnan(sample["features"])
        if dataset.missing == "median":
            kept.frombytes(sample["features"].tobytes())
        for name, value in zip(seen, sample["categories"], strict=True):
            seen[name].add(value)
            _refuse_many(dataset, name, len(seen[name]))
    if empty := [name for name, count in zip(columns.numbers, counts, strict=True) if not count]:
        raise DataError(
            f"{dataset.source}: the column '{empty[0]}' has no value in the training split. "
            "List it under ignore:"
        )
    fill = totals / counts if dataset.missing == "mean" else np.zeros_like(totals)
    if dataset.missing == "median":
        fill = np.nanmedian(np.frombuffer(kept, np.float32).reshape(rows, len(totals)), 0)
    categories = {name: in_class_order(values) for name, values in seen.items()}
    return Encoding(columns.numbers, categories, fill)


class Encoding:
    def __init__(
        self, numbers: list[str], categories: dict[str, list[str]], fill: np.ndarray
    ) -> None:
        self.categories, self.fill = categories, fill
        pairs = [(name, value) for name, values in categories.items() for value in values]
        self.columns = numbers + [f"{name}={value or '(missing)'}" for name, value in pairs]
        self._places = {pair: place for place, pair in enumerate(pairs, len(numbers))}
        self._unseen: Counter[str] = Counter()

    def warnings(self) -> Iterator[str]:
        """Ask once every row has been encoded."""
        for name, count in self._unseen.items():
            yield (
                f"{count:,} held-out rows have a value in the column '{name}' that training "
                "lacks. It is encoded as all zeros."
            )
        for name, values in self.categories.items():
            if twins := spelt_alike(values):
                yield (
                    f"values in the column '{name}' differ only in case, accent form or "
                    f"punctuation, and count as different categories: {abridged(twins)}."
                )

    def __call__(self, sample: Sample) -> Sample:
        given, features = sample["features"], np.zeros(len(self.columns), np.float32)
        features[: len(given)] = np.where(np.isnan(given), self.fill, given)
        for pair in zip(self.categories, sample["categories"], strict=True):
            if pair in self._places:
                features[self._places[pair]] = 1
            else:
                self._unseen[pair[0]] += 1
        return {"features": features, "label": sample["label"]}
