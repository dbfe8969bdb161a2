"""Samples shared out over ranks and DataLoader workers, for people's own loops and the audit."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from everyrank.core.order import permutation, share
from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset

_INT64 = range(-(2**63), 2**63)


def worker_place() -> tuple[int, int]:
    """Return this DataLoader worker's number, and how many workers there are."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


class ShardStream(IterableDataset[Sample]):
    """Yields each sample of a split exactly once, across all ranks and their workers.

    Shares differ by one sample at most, whatever the shards' sizes; nothing is repeated to even
    them out. `rank` and `world_size` default to those of the process group, if there is one.
    Given the DataLoader's `batch_size`, batches come in one order with any number of workers.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.dataset = ShardDataset(folder)
        self.shuffle, self.seed, self.batch_size = shuffle, seed, batch_size
        grouped = dist.is_initialized()
        self.rank = (dist.get_rank() if grouped else 0) if rank is None else rank
        self.world_size = world_size or (dist.get_world_size() if grouped else 1)
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is outside a world of {self.world_size}")
        # In shared memory, so that `set_epoch` reaches persistent workers too.
        self._epoch_and_start = torch.zeros(2, dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch's order, and seek past the `start` samples that all ranks have had."""
        self._epoch_and_start.copy_(torch.tensor([epoch, start]))

    def positions(self) -> np.ndarray:
        """Return the places in the split of this rank's samples, in order."""
        epoch, start = self._epoch_and_start.tolist()
        count = len(self.dataset)
        if self.shuffle:
            order = permutation(count, self.dataset.manifest.fingerprint, self.seed, epoch)
            return order[start + self.rank :: self.world_size]
        own, done = (share(total, self.rank, self.world_size) for total in (count, start))
        return np.arange(own.start + done.stop - done.start, own.stop)

    def __len__(self) -> int:
        return len(self.positions())

    def worker_positions(self) -> Iterator[int]:
        """Return the part of `positions` that falls to this DataLoader worker."""
        positions, (worker, workers) = self.positions(), worker_place()
        if self.batch_size:  # The DataLoader takes a batch from each worker in turn.
            batches = np.arange(len(positions)) // self.batch_size
            return map(int, positions[batches % workers == worker])
        if workers > 1 and self._epoch_and_start[1]:
            raise ValueError("to seek with several workers, give ShardStream the batch_size")
        return map(int, positions[share(len(positions), worker, workers)])

    def __iter__(self) -> Iterator[Sample]:
        return (self.dataset[position] for position in self.worker_positions())


def _stacked(values: list[Any]) -> Any:
    if all(isinstance(value, int) for value in values):
        return torch.tensor(values) if all(value in _INT64 for value in values) else values
    if all(isinstance(value, int | float) for value in values):
        return torch.tensor(values, dtype=torch.float64)  # As torch's own default_collate does.
    if all(isinstance(value, np.ndarray) and value.dtype.kind in "biufc" for value in values):
        if len({value.shape for value in values}) == 1:
            return torch.from_numpy(np.array(values))
        return [torch.tensor(value) for value in values]
    return values


def collate(samples: Sequence[Sample]) -> dict[str, Any]:
    """Make a batch. Numbers and arrays of one shape are stacked; all else becomes a list.

    Ragged arrays become a list of tensors. A field that a sample lacks is None in its list.
    """
    fields = dict.fromkeys(field for sample in samples for field in sample)
    return {field: _stacked([sample.get(field) for sample in samples]) for field in fields}
