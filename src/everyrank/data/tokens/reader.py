"""A split whose documents have been tokenized. Opening it reads nothing that grows with them."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.core.rows import Packed, Positions, Rows, Shuffled
from everyrank.data.arrays import CheckedArray, stored_arrays
from everyrank.data.shards.codec import KEY, Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.tokens.files import ShardTokens, listed_parts
from everyrank.utils.storage import digest_of

IDS = "__tokens__"
"""The field of a sample that has its document's tokens."""
SMALL_EPOCH = 50_000
"""With fewer documents and rows than this, an epoch's order is not worth a file."""
_MOST_OPEN_PARTS = 32


class TokenDataset(ShardDataset):
    """Indexing it gives the samples of the shards, and `tokens_of` their tokens."""

    def __init__(self, folder: Path, tokens: Path, width: int, shuffles_rows: bool) -> None:
        super().__init__(folder)
        self._tokens, self._width, self._shuffles_rows = tokens, width, shuffles_rows
        self._parts = listed_parts(tokens)
        self._firsts = list(accumulate((part["samples"] for part in self._parts), initial=0))
        self._arrays = lru_cache(_MOST_OPEN_PARTS)(self._open_part)
        self.rows_per_epoch = -(-sum(part["tokens"] for part in self._parts) // width)

    def _check_index(self) -> None:
        """Hashing it would take a rank as long as the corpus is large. The audit has done so."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self._tokens, self._width, self._shuffles_rows)

    def _open_part(self, number: int) -> tuple[CheckedArray, CheckedArray]:
        part = ShardTokens(self._tokens, self._parts[number]["shard"])
        return CheckedArray(part.index), CheckedArray(part.tokens)

    def tokens_of(self, position: int, start: int, stop: int) -> Sample:
        """Only the tokens from `start` to `stop`, and the target after them, are checked."""
        number = bisect_right(self._firsts, position) - 1
        (index, tokens), place = self._arrays(number), position - self._firsts[number]
        key, first, end = index.read(3 * place, 3 * place + 3).tolist()
        tokens.read(first + start, min(first + stop + 1, end))
        return {KEY: str(key), IDS: tokens.unchecked[first:end]}

    def lengths(self, positions: Positions) -> Positions:
        by_position, lengths = np.argsort(positions), np.empty(len(positions), np.int64)
        bounds = np.searchsorted(positions, self._firsts, sorter=by_position)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            index, chosen = (
                self._arrays(number)[0],
                by_position[bounds[number] : bounds[number + 1]],
            )
            _, starts, stops = index.read(0, len(index)).reshape(-1, 3).T
            lengths[chosen] = (stops - starts)[positions[chosen] - self._firsts[number]]
        return lengths

    def stored_rows(self, key: object, build: Callable[[], Rows]) -> Rows:
        """Return an epoch's packed rows, which one process works out for all ranks and restarts."""
        if len(self) + self.rows_per_epoch < SMALL_EPOCH:
            return build()

        def arrays() -> list[Any]:
            rows: Any = build()
            packed = rows.rows if self._shuffles_rows else rows
            return [packed.order, packed.starts, *([rows.places] if self._shuffles_rows else [])]

        name = digest_of([key, self._width, self._shuffles_rows])[:16]
        kinds = ("order", "starts", "rows")[: 2 + self._shuffles_rows]
        paths = [self._tokens / "epochs" / f"{name}.{kind}" for kind in kinds]
        order, starts, *places = stored_arrays(paths, arrays)
        packed = Packed.from_arrays(order, starts, self._width)
        return Shuffled.from_arrays(packed, places[0]) if places else packed
