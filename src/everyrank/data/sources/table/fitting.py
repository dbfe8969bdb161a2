"""Finds a table's fill values, categories and statistics, from the training split alone."""

import itertools
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.encoding import Encoding, features_of
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.labels import spelt_alike
from everyrank.data.sources.table.checks import MOST_CLASSES
from everyrank.data.sources.table.columns import Columns
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.spelling import Spelling
from everyrank.utils.errors import DataError
from everyrank.utils.findings.reading import SIMILAR_VALUES, UNSEEN_CATEGORIES


def _refuse_many(dataset: Table, name: str, values: int) -> None:
    if values > MOST_CLASSES:
        raise DataError(
            f"{dataset.source}: the column '{name}' has more than {MOST_CLASSES:,} "
            "different values. Move it from categories: to ignore:"
        )


def fit_encoding(train: Iterable[Sample], columns: Columns, dataset: Table) -> Encoding:
    seen: dict[str, set[str]] = {name: set() for name in columns.categories}
    # Only a median needs every value in memory.
    kept, rows = array("B"), 0
    totals, counts = np.zeros((2, len(columns.numbers)))
    for sample in train:
        features, rows = features_of(sample), rows + 1
        is_present = features == features
        totals += np.where(is_present, features, 0)
        counts += is_present
        if dataset.missing == "median":
            kept.frombytes(features.tobytes())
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
        fill = np.nanmedian(np.frombuffer(kept, features.dtype).reshape(rows, len(totals)), 0)
    in_order = Spelling(columns.decimal).in_order
    return Encoding({name: in_order(values) for name, values in seen.items()}, fill.tolist())


def one_hot_columns(categories: dict[str, list[str]]) -> list[str]:
    return [f"{name}={v or '(missing)'}" for name, values in categories.items() for v in values]


def report_on(encoding: Encoding) -> None:
    """Ask once every row has been encoded."""
    for name, count in encoding.unseen.items():
        UNSEEN_CATEGORIES.report(
            f"{count:,} held-out rows have a value in the column '{name}' that training "
            "lacks. It is encoded as all zeros."
        )
    for name, values in encoding.categories.items():
        if twins := spelt_alike(values):
            SIMILAR_VALUES.report(
                f"values in the column '{name}' differ only in case, accent form or "
                f"punctuation, and count as different categories: {abridged(twins)}."
            )


def mean_and_std(blocks: Iterator[np.ndarray]) -> tuple[list[float], list[float]]:
    """Of each column, given the rows some at a time."""
    # Summing distances from the first row keeps the variance accurate for large values.
    first, count = next(blocks), 0
    origin = first[0].astype(np.float64)
    total, squares = np.zeros((2, 1, len(origin)))
    for rows in itertools.chain([first], blocks):
        distances, count = rows - origin, count + len(rows)
        # `cumsum` adds row by row, so the bits do not depend on how many rows are taken at once.
        total = np.cumsum(np.concatenate([total, distances]), 0)[-1:]
        squares = np.cumsum(np.concatenate([squares, distances**2]), 0)[-1:]
    shift = total[0] / count
    std = np.sqrt(np.maximum(squares[0] / count - shift**2, 0))
    return (origin + shift).tolist(), np.where(std > 0, std, 1).tolist()
