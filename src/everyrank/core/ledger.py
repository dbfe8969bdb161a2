"""Counts what the ranks really trained on, by the keys stored in the samples."""

import copy
from array import array
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from everyrank.core.distributed import CommTimer, Group, all_gather_object
from everyrank.core.order import scramble

Positions = NDArray[np.int64]
Spans = Iterable[Sequence[Positions] | Positions]
"""Batches of positions, starts and stops."""
DATASET_BITS = 48
"""In a mixture, a recorded key has the number of its dataset above these bits."""
_USED, _EXPECTED, _HASH = range(3)


def _span_hashes(positions: Positions, starts: Positions, stops: Positions) -> Positions:
    """Hash spans of samples so that adjoining ones add up to the hash of the whole.

    Counts alone would miss one span that is used in place of another as long.
    """
    base = positions.astype(np.uint64) << np.uint64(32)
    ends = scramble(base + stops.astype(np.uint64)) - scramble(base + starts.astype(np.uint64))
    return ends.view(np.int64)


def _summed(entries: list[Positions]) -> Positions:
    """Add up pairs of rows, of positions and amounts, and keep the positions that are not at 0."""
    positions, amounts = np.concatenate([np.zeros((2, 0), np.int64), *entries], axis=1)
    distinct, places = np.unique(positions, return_inverse=True)
    sums = np.zeros(len(distinct), np.int64)
    np.add.at(sums, places, amounts)
    return np.stack([distinct, sums])[:, sums != 0]


class Ledger:
    """`keys` has each sample's key, in rising order. A sample's position is its place there.

    A mixture gives a list with the keys of each dataset, and their positions follow each other.
    Only samples whose use differs from what `check` has expected take up memory.
    """

    def __init__(
        self,
        keys: NDArray[Any] | list[NDArray[Any]],
        group: Group,
        waiting: CommTimer = nullcontext,
    ) -> None:
        self._keys = keys if isinstance(keys, list) else [keys]
        self._group, self._waiting = group, waiting
        self._firsts = np.cumsum([0, *map(len, self._keys)])[:-1]
        self._recorded = array("q")  # By this rank. All else is the same on every rank.
        self._surplus: list[Positions] = []
        self._totals = np.zeros((3, len(self._keys)), np.int64)
        self.unchecked_sum = 0
        """For the caller: the `checksum`s of what all ranks have used since the last `check`."""
        self.checked_rows = 0
        """For the caller: how many of the epoch's rows it has given to `check`."""

    def record(self, used: Sequence[tuple[int, int, int]]) -> None:
        """Count spans of samples, each given as a key, a start and a stop."""
        self._recorded.extend(chain.from_iterable(used))

    def checksum(self, used: Sequence[tuple[int, int, int]]) -> int:
        keys, starts, stops = np.array(used, np.int64).reshape(-1, 3).T
        return int(_span_hashes(self._positions_of(keys), starts, stops).sum())

    def alone(self, expected: Spans) -> "Ledger | None":
        """Return a copy that needs no other rank, if by the checksums all used what was due."""
        alone, due = copy.copy(self), 0
        alone._group, alone._recorded = None, array("q")
        alone._surplus, alone._totals = list(self._surplus), self._totals.copy()
        for spans in expected:
            due += int(_span_hashes(*spans).sum())
            alone._count(_USED, *spans)
        return None if (due - self.unchecked_sum) % 2**64 else alone

    def _positions_of(self, keys: Positions) -> Positions:
        datasets, own_keys = np.divmod(keys, 1 << DATASET_BITS)
        positions = self._firsts[datasets]
        for number, known in enumerate(self._keys):
            chosen = datasets == number
            # With another dtype, NumPy would convert all the known keys.
            positions[chosen] += np.searchsorted(known, own_keys[chosen].astype(known.dtype))
        return positions

    def _datasets_of(self, positions: Positions) -> Positions:
        return np.searchsorted(self._firsts, positions, side="right") - 1

    def _count(self, total: int, positions: Positions, starts: Positions, stops: Positions) -> None:
        sign, datasets = (1 if total == _USED else -1), self._datasets_of(positions)
        np.add.at(self._totals[total], datasets, stops - starts)
        np.add.at(self._totals[_HASH], datasets, sign * _span_hashes(positions, starts, stops))
        self._surplus.append(np.stack([positions, sign * (stops - starts)]))

    def check(self, expected: Spans) -> None:
        """Set what all ranks have used against what was due so far. Every rank has to call this."""
        keys, starts, stops = np.array(self._recorded, np.int64).reshape(-1, 3).T
        self._recorded, own = array("q"), (self._positions_of(keys), starts, stops)
        for used in all_gather_object(own, self._group, self._waiting):
            self._count(_USED, *used)
        for spans in expected:
            self._count(_EXPECTED, *spans)
        self._surplus, self.unchecked_sum = [_summed(self._surplus)], 0

    def state(self) -> dict[str, torch.Tensor]:
        """Return the counts of all ranks. Every rank has to call this."""
        self.check(())
        values = (self._surplus[0], self._totals, [self.checked_rows])
        named = zip(("surplus", "totals", "checked_rows"), values, strict=True)
        return {name: torch.tensor(np.ascontiguousarray(value)) for name, value in named}

    def load(self, state: dict[str, torch.Tensor]) -> None:
        if "tally" in state:  # Checkpoints up to version 2 have each sample's uses, then the hash.
            uses, span_hash = np.split(state["tally"].numpy(), [-1])
            self._surplus = [np.stack([np.flatnonzero(uses), uses[uses != 0]])]
            self._totals[:, 0], self.checked_rows = (uses.sum(), 0, span_hash[0]), 0
        else:
            self._surplus, self._totals[:] = [state["surplus"].numpy().copy()], state["totals"]
            self.checked_rows = int(state["checked_rows"])

    def close_epoch(self, expected: Spans) -> dict[str, Any]:
        """Check the rest of an epoch, return what was found in all of it, and start a new one."""
        self.check(expected)
        positions, amounts = self._surplus[0]
        datasets = self._datasets_of(positions)
        each = [
            _findings(amounts[datasets == number], self._totals[:, [number]])
            for number in range(len(self._keys))
        ]
        found = _findings(amounts, self._totals) | ({"datasets": each} if each[1:] else {})
        self._surplus, self._totals[:], self.checked_rows = [], 0, 0
        return found


def _findings(surplus: Positions, totals: Positions) -> dict[str, Any]:
    return {
        "expected": int(totals[_EXPECTED].sum()),
        "used": int(totals[_USED].sum()),
        "missing": int(-surplus[surplus < 0].sum()),
        "repeated": int(surplus[surplus > 0].sum()),
        "misplaced": bool(totals[_HASH].any()),
    }
