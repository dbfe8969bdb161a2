"""What a run has recorded so far. Checkpoints carry it across restarts."""

import resource
import sys
from dataclasses import dataclass, field

import torch

from everyrank.parallel.ranks import Ranks
from everyrank.storage import Record
from everyrank.training.step import Outcome

_SUMMED = ("samples", "count", "loss_sum", "compute_s", "wait_s")


def _peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


@dataclass
class History:
    steps: list[Record] = field(default_factory=list)
    evaluations: list[Record] = field(default_factory=list)
    epochs: list[Record] = field(default_factory=list)
    """The ledger's verdict on each epoch."""
    parity: list[Record] = field(default_factory=list)
    work: list[Record] = field(default_factory=list)
    """Each rank's share of each epoch."""
    best: Record | None = None
    training_s: float = 0.0
    """Time in steps, without evaluation, checkpoints and the parity check."""


class WorkLog:
    """This rank's work since the history was last brought up to date."""

    def __init__(self, ranks: Ranks, history: History) -> None:
        self._ranks, self._history = ranks, history
        self._pending: dict[int, list[float]] = {}

    def add(self, outcome: Outcome, seconds: float, waited: float) -> None:
        own = (outcome.own_rows, outcome.own_count, outcome.own_loss_sum, seconds - waited, waited)
        totals = self._pending.setdefault(outcome.record["epoch"], [0] * len(_SUMMED))
        totals[:] = [total + value for total, value in zip(totals, own, strict=True)]

    def settle(self) -> None:
        """Merge every rank's pending work into the history. Every rank has to call this."""
        known = {(entry["rank"], entry["epoch"]): entry for entry in self._history.work}
        gathered = self._ranks.gather((self._pending, _peak_memory_mb(self._ranks.device)))
        for rank, (pending, memory) in enumerate(gathered):
            for epoch, totals in pending.items():
                entry = known.setdefault((rank, epoch), {"rank": rank, "epoch": epoch})
                for name, total in zip(_SUMMED, totals, strict=True):
                    entry[name] = entry.get(name, 0) + total
                entry["peak_memory_mb"] = max(entry.get("peak_memory_mb", 0), memory)
        self._history.work[:] = [known[key] for key in sorted(known)]
        self._pending = {}
