"""How much each rank has done and waited in each epoch."""

import resource
import sys
import time
from collections.abc import Callable

import torch

from everyrank.core.engine import Work
from everyrank.core.ranks import Ranks
from everyrank.utils.storage import Record

_SUMMED = ("samples", "count", "loss_sum", "compute_s", "wait_s")


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


class RankStats:
    """All ranks' work since the last checkpoint. Each rank knows it, in case the others die."""

    def __init__(self, ranks: Ranks, seconds_in_checks: Callable[[], float]) -> None:
        self._ranks, self._seconds_in_checks = ranks, seconds_in_checks
        self._pending: dict[tuple[int, int], Record] = {}

    def _clock(self) -> float:
        return time.perf_counter() - self._seconds_in_checks()

    def _entry(self, rank: int, epoch: int) -> Record:
        empty = {"rank": rank, "epoch": epoch} | dict.fromkeys((*_SUMMED, "peak_memory_mb"), 0)
        return self._pending.setdefault((rank, epoch), empty)

    def begin_step(self) -> None:
        self._began, self._waited = self._clock(), self._ranks.waited_s
        self._busy = [0.0] * self._ranks.size

    def add(self, epoch: int, work: list[Work], is_last_update: bool) -> None:
        self._busy = [before + own.seconds for before, own in zip(self._busy, work, strict=True)]
        for rank, own in enumerate(work) if is_last_update else ():
            entry = self._entry(rank, epoch)
            entry["samples"] += int(own.rows)
            entry["count"] += int(own.terms) if own.terms.is_integer() else own.terms
            entry["loss_sum"] += own.loss_sum
            entry["peak_memory_mb"] = own.peak_memory_mb

    def end_step(self, epoch: int) -> float:
        """Return the step's seconds. Its update is taken to be as long on the other ranks."""
        seconds, waited = self._clock() - self._began, self._ranks.waited_s - self._waited
        update = max(0.0, seconds - waited - self._busy[self._ranks.rank])
        for rank, busy in enumerate(self._busy):
            self._entry(rank, epoch)["compute_s"] += busy + update
            self._entry(rank, epoch)["wait_s"] += max(0.0, seconds - busy - update)
        return seconds

    def take(self) -> list[Record]:
        pending, self._pending = self._pending, {}
        return list(pending.values())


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
