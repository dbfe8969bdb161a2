"""How much each rank has done and waited in each epoch."""

import resource
import sys

import torch

from everyrank.core.ranks import Ranks
from everyrank.train.step import Outcome
from everyrank.utils.storage import Record

_SUMMED = ("samples", "count", "loss_sum", "compute_s", "wait_s")


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


class RankStats:
    """This rank's work since the last checkpoint."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._pending: dict[int, list[float]] = {}

    def add(self, outcome: Outcome, seconds: float, waited: float) -> None:
        own = (
            outcome.local_rows,
            outcome.local_count,
            outcome.local_loss_sum,
            seconds - waited,
            waited,
        )
        totals = self._pending.setdefault(outcome.record["epoch"], [0] * len(_SUMMED))
        totals[:] = [total + value for total, value in zip(totals, own, strict=True)]

    def gather_and_reset(self) -> list[Record]:
        """Return every rank's pending work, and forget it. Every rank has to call this."""
        gathered = self._ranks.all_gather_object(
            (self._pending, peak_memory_mb(self._ranks.device))
        )
        self._pending = {}
        return [
            {"rank": rank, "epoch": epoch, **dict(zip(_SUMMED, totals, strict=True))}
            | {"peak_memory_mb": memory}
            for rank, (pending, memory) in enumerate(gathered)
            for epoch, totals in pending.items()
        ]


def by_rank(pieces: list[Record]) -> dict[int, list[Record]]:
    """Join the pieces into one entry for each rank and epoch."""
    joined: dict[int, dict[int, Record]] = {}
    for piece in pieces:
        epochs = joined.setdefault(piece["rank"], {})
        if known := epochs.get(piece["epoch"]):
            memory = max(known["peak_memory_mb"], piece["peak_memory_mb"])
            piece = piece | {name: known[name] + piece[name] for name in _SUMMED}
            piece["peak_memory_mb"] = memory
        epochs[piece["epoch"]] = piece
    return {rank: list(epochs.values()) for rank, epochs in joined.items()}
