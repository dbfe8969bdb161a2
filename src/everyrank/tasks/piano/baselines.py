"""Held-out loss of n-gram models, on the very tokens that `piano` is scored on."""

from pathlib import Path

import numpy as np

from everyrank.data.shards.manifest import DATASET
from everyrank.data.shards.reader import ShardDataset
from everyrank.utils.storage import read_record

_DISCOUNT = 0.75


def _grams(split: ShardDataset, order: int, size: int) -> np.ndarray:
    """Return each token but a piece's first with its context, as one number in base `size`."""
    grams = []
    for sample in split:
        tokens = sample["tokens"].astype(np.int64)
        padded = np.concatenate([np.zeros(order - 1, np.int64), tokens])
        places = (padded[n + 1 : n + len(tokens)] * size ** (order - 1 - n) for n in range(order))
        grams.append(sum(places))
    return np.concatenate(grams)


def _look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, values[places], 0)


def ngram_loss(data: Path, order: int) -> float:
    """Return nats a token on the test split, under interpolated absolute discounting."""
    size = len(read_record(data / DATASET, "dataset")["info"]["vocabulary"])
    train, test = (_grams(ShardDataset(data / split), order, size) for split in ("train", "test"))
    probability = np.full(len(test), 1 / size)
    for length in range(1, order + 1):
        grams, counts = np.unique(train % size**length, return_counts=True)
        contexts, first, kinds = np.unique(grams // size, return_index=True, return_counts=True)
        wanted = test % size**length
        seen = _look_up(contexts, np.add.reduceat(counts, first), wanted // size)
        kept = (_look_up(grams, counts, wanted) - _DISCOUNT).clip(min=0)
        shared = _DISCOUNT * _look_up(contexts, kinds, wanted // size) * probability
        probability = np.where(seen > 0, (kept + shared) / seen.clip(min=1), probability)
    return float(-np.log(probability).mean())
