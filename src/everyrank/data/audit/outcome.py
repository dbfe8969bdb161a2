"""What an audit has found, and the loader that both kinds of audit read through."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from everyrank.utils.storage import Record


@dataclass
class Outcome:
    shards: int
    ranks: list[Record]
    damaged: list[str]
    checks: list[Record]
    fix: str
    rejected: list[Record] = field(default_factory=list)


def in_batches(notes: IterableDataset[Any], batch: int | None, workers: int) -> Iterable[Any]:
    """Workers decode the samples and send back only notes on them, which keeps memory flat."""
    return DataLoader(notes, batch_size=batch, num_workers=workers, collate_fn=_unchanged)


def _unchanged(batch: Any) -> Any:
    return batch
