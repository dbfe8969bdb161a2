"""Finds the samples that are copies of each other, within a dataset and across datasets.

Rows of a few coarse columns are equal by chance, and are then different people. So equal samples
count as copies only if there are far more of them than chance would give.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from everyrank.core.order import scramble
from everyrank.data.shards.codec import Sample, inputs_of
from everyrank.data.shards.encoding import FLOAT64

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

_FILE = "hashes.npz"
_MOST_VALUES = 1 << 20
_MOST_COARSE_VALUES = 100
_ROWS_THAT_TELL_A_FILE = 32
_ROWS_FOR_A_VALUE = 5
_NEGLIGIBLE = 1e-12
_MARGIN = 3  # Columns that go together repeat more often than independent ones.


def occur_in(values: Hashes, others: Hashes) -> Mask:
    """`np.isin`, which takes several times as long."""
    if not len(others):
        return np.zeros(len(values), bool)
    known = np.sort(others)
    return known[np.searchsorted(known, values).clip(max=len(known) - 1)] == values


def joined(identities: Hashes, contents: Hashes) -> Hashes:
    """Give all samples that are linked by equal identities or contents their least identity."""
    names, unit = np.unique(identities, return_inverse=True)
    _, first, content = np.unique(contents, return_index=True, return_inverse=True)
    root, here, there = np.arange(len(names)), unit, unit[first][content]
    while (apart := root[here] != root[there]).any():
        here, there = here[apart], there[apart]
        ends = root[here], root[there]
        np.minimum.at(root, np.maximum(*ends), np.minimum(*ends))
        while (root != root[root]).any():
            root = root[root]
    return names[root][unit]


def _cells(sample: Sample) -> list[object] | None:
    """None unless the sample is a row of numbers and categories."""
    inputs, cells = inputs_of(sample), list[object]()
    if FLOAT64 in inputs:
        inputs.pop("features", None)
    for field, value in inputs.items():
        if field == "categories" and isinstance(value, list):
            cells += map(str, value)
        elif isinstance(value, int | float):
            cells.append(value)
        elif isinstance(value, np.ndarray) and value.ndim < 2 and value.dtype.kind in "biuf":
            cells += value.ravel().tolist()
        else:
            return None
    return cells


def _columns(samples: Iterable[Sample]) -> Iterator[np.ndarray]:
    rows: list[list[object]] = []
    for sample in samples:
        cells = _cells(sample)
        if cells is None or (rows and len(cells) != len(rows[0])):
            return
        rows.append(cells)
        if len(rows) * len(cells) > _MOST_VALUES:
            break
    yield from map(np.array, zip(*rows, strict=True))


def _with_one_hots_joined(columns: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Make one column of neighbouring flags that are never set together."""
    joined: list[np.ndarray] = []
    follows_flag = False
    for column in columns:
        is_flag = set(np.unique(column).tolist()) <= {0, 1}
        if is_flag and follows_flag and not column[joined[-1] != 0].any():
            joined[-1] = joined[-1] + column * (joined[-1].max() + 1.0)
        else:
            joined.append(column)
        follows_flag = is_flag
    return joined


def _is_fine(column: np.ndarray) -> bool:
    if column.dtype.kind != "f" or len(values := np.unique(column)) <= _MOST_COARSE_VALUES:
        return False
    return bool(np.isclose(values, values.round(3), rtol=2e-7, atol=0).mean() < 0.5)


def chance_of_equal(samples: Iterable[Sample]) -> float:
    """Return how likely two rows would be equal if their columns were drawn independently.

    It is 0 for pictures, texts and all else that is no row, and for fine measurements.
    """
    columns = _with_one_hots_joined(_columns(samples))
    if not columns or any(map(_is_fine, columns)):
        return 0.0
    codes = np.array([np.unique(column, return_inverse=True)[1] for column in columns])
    rest, rows = codes[np.argsort(-codes.max(1), kind="stable")], codes.shape[1]
    distinct_rows, chance = len({row.tobytes() for row in codes.T}), 1.0
    while len(rest) and chance > _NEGLIGIBLE:
        column, rest = rest[0], rest[1:]
        _, first, counts = np.unique(column, return_index=True, return_counts=True)
        chance *= (counts * (counts - 1)).sum() / max(1, rows * (rows - 1))
        if _ROWS_FOR_A_VALUE * len(counts) <= distinct_rows:
            # What follows from a coarse column, as a name from its code, tells no rows apart.
            rest = rest[(rest != rest[:, first[column]]).any(1)]
    return float(chance) if chance > _NEGLIGIBLE else 0.0


def _is_beyond_chance(found: int, most: float, samples: int) -> bool:
    """`most` of the samples would repeat at `_MARGIN` times the chance."""
    return found > most + 4 * math.sqrt(most * (1 - most / max(1, samples)))


def repeats_in(values: Hashes) -> int:
    ordered = np.sort(values)
    return int((ordered[1:] == ordered[:-1]).sum())


def are_copies(repeats: int, samples: int, chance: float) -> bool:
    """Whether so many repeated contents are more than chance explains."""
    chance *= _MARGIN
    distinct = -math.expm1(-samples * chance) / chance if chance else samples
    return _is_beyond_chance(repeats, max(0.0, samples - distinct), samples)


@dataclass(frozen=True)
class SampleHashes:
    """What samples are recognised by in any dataset. Labels have no part in it."""

    identities: Hashes
    """Of its file, document or question; or else of the row at its place in its file."""
    contents: Hashes
    groups: Hashes
    """Empty without `group_by`."""
    chance: float
    """That two different samples have one content."""

    @classmethod
    def of(
        cls, rows: np.ndarray, origins: np.ndarray, groups: Hashes, chance: float
    ) -> "SampleHashes":
        contents, is_early = rows["content"], origins["row"] <= _ROWS_THAT_TELL_A_FILE
        # A file is known by its first rows, so that it may be renamed, and may grow.
        of_file = np.zeros(origins["file"].max() + 1, np.uint64)
        np.add.at(of_file, origins["file"][is_early], scramble(contents[is_early]))
        places = scramble(contents ^ of_file[origins["file"]]) + origins["row"]
        has_none = (rows["identity"] == np.arange(len(rows), dtype=np.uint64)) | bool(chance)
        return cls(np.where(has_none, places, rows["identity"]), contents, groups, chance)

    def __len__(self) -> int:
        return len(self.contents)

    def __getitem__(self, places: np.ndarray) -> "SampleHashes":
        groups = self.groups[places] if len(self.groups) else self.groups
        return SampleHashes(self.identities[places], self.contents[places], groups, self.chance)

    def _repeat(self, others: "SampleHashes") -> bool:
        """Whether more of these samples have a content of the others than chance explains."""
        contents = self.contents[~occur_in(self.identities, others.identities)]
        most = -math.expm1(-len(others) * others.chance * _MARGIN) * len(contents)
        found = int(occur_in(contents, others.contents).sum())
        return _is_beyond_chance(found, most, len(contents))

    def _match(self, others: "SampleHashes", by_content: bool) -> Mask:
        same = occur_in(self.identities, others.identities)
        return same | occur_in(self.contents, others.contents) if by_content else same

    def are_among(self, trained: "SampleHashes") -> Mask:
        """Say for each held-out sample whether it is one of the trained ones, or a copy."""
        return self._match(trained, not trained.chance or self._repeat(trained))

    def are_copies_of(self, held_out: "SampleHashes") -> Mask:
        """The converse. Chance is judged on the held-out side, where copies would do harm."""
        return self._match(held_out, not self.chance or held_out._repeat(self))

    def write(self, folder: Path) -> None:
        np.savez(folder / _FILE, **vars(self))

    @classmethod
    def read(cls, folder: Path) -> "SampleHashes | None":
        """Return them by the samples' keys, or None for the shards of an earlier release."""
        if not (folder / _FILE).exists():
            return None
        with np.load(folder / _FILE) as stored:
            arrays = (stored[name] for name in ("identities", "contents", "groups"))
            return cls(*arrays, chance=float(stored["chance"]))  # type: ignore[misc]
