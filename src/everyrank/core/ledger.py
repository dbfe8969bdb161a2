"""Counts what the ranks really trained on, by the keys stored in the samples."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from everyrank.core.distributed import CommTimer, Group, all_reduce
from everyrank.core.order import scramble

Positions = NDArray[np.int64]


def _span_hash(positions: Positions, starts: Positions, stops: Positions) -> np.int64:
    """Hash spans of samples so that adjoining ones add up to the hash of the whole.

    Counts alone would miss one span that is used in place of another as long.
    """
    base = positions.astype(np.uint64) << np.uint64(32)
    ends = scramble(base + stops.astype(np.uint64)) - scramble(base + starts.astype(np.uint64))
    return ends.view(np.int64).sum()


class Ledger:
    """`keys` has each sample's key, in rising order. A sample's position is its place there."""

    def __init__(self, keys: NDArray[Any], group: Group, waiting: CommTimer = nullcontext) -> None:
        self._keys, self._group, self._waiting = keys.astype(np.int64), group, waiting
        # This rank's uses of each sample in the current epoch, and then the sum of their hashes.
        self._counts = np.zeros(len(keys) + 1, np.int64)

    def record(self, used: Sequence[tuple[int, int, int]]) -> None:
        """Count spans of samples, each given as a key, a start and a stop."""
        keys, starts, stops = np.array(used, np.int64).reshape(-1, 3).T
        positions = np.searchsorted(self._keys, keys)
        np.add.at(self._counts, positions, stops - starts)
        self._counts[-1:] += _span_hash(positions, starts, stops)

    def state(self) -> dict[str, torch.Tensor]:
        """Return the counts of all ranks. Every rank has to call this."""
        return {"tally": all_reduce(torch.tensor(self._counts), self._group, self._waiting)}

    def load(self, state: dict[str, torch.Tensor]) -> None:
        if self._group is None or self._group.rank() == 0:
            self._counts[:] = state["tally"].numpy()

    def close_epoch(self, expected: Iterable[Sequence[Positions] | Positions]) -> dict[str, Any]:
        """Compare the counts with batches of positions, starts and stops, and start a new epoch."""
        surplus = all_reduce(torch.from_numpy(self._counts), self._group, self._waiting).numpy()
        used, planned = int(surplus[:-1].sum()), 0
        for positions, starts, stops in expected:
            np.subtract.at(surplus, positions, stops - starts)
            surplus[-1:] -= _span_hash(positions, starts, stops)
            planned += int((stops - starts).sum())
        counts = surplus[:-1]
        found = {
            "expected": planned,
            "used": used,
            "missing": int(-counts[counts < 0].sum()),
            "repeated": int(counts[counts > 0].sum()),
            "misplaced": bool(surplus[-1]),
        }
        self._counts[:] = 0
        return found
