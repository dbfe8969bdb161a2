"""`exactly_once`: counts what the ranks really trained on, by the keys stored in the samples."""

import numpy as np
import torch

from everyrank.checks.verdict import verdict
from everyrank.parallel.ranks import Ranks
from everyrank.shards.codec import KEY
from everyrank.shards.order import scramble
from everyrank.shards.reader import ShardDataset
from everyrank.shards.rows import Positions
from everyrank.storage import Record
from everyrank.tasks.base import Row
from everyrank.training.batches import Step


def _mark(positions: Positions, starts: Positions, stops: Positions) -> np.int64:
    """Hash stretches of samples so that adjoining ones add up to the hash of the whole.

    Counts alone would miss one stretch that is used in place of another as long.
    """
    base = positions.astype(np.uint64) << np.uint64(32)
    ends = scramble(base + stops.astype(np.uint64)) - scramble(base + starts.astype(np.uint64))
    return ends.view(np.int64).sum()


class Ledger:
    def __init__(self, split: ShardDataset, samples: Positions, ranks: Ranks) -> None:
        self._ranks, self._samples = ranks, samples
        self._keys = split.index["key"].astype(np.int64)
        self._lengths = split.index["length"]
        # This rank's uses of each sample in the current epoch, and then the sum of their marks.
        self._tally = np.zeros(len(split) + 1, np.int64)

    def record(self, rows: list[Row]) -> None:
        used = [(int(sample[KEY]), start, stop) for row in rows for sample, start, stop in row]
        keys, starts, stops = np.array(used, np.int64).reshape(-1, 3).T
        positions = np.searchsorted(self._keys, keys)
        np.add.at(self._tally, positions, stops - starts)
        self._tally[-1:] += _mark(positions, starts, stops)

    def state(self) -> dict[str, torch.Tensor]:
        """Return the tally of all ranks. Every rank has to call this."""
        return {"tally": self._ranks.add_up(torch.tensor(self._tally))}

    def load(self, state: dict[str, torch.Tensor]) -> None:
        if self._ranks.data_rank == 0:
            self._tally[:] = state["tally"].numpy()

    def close_epoch(self, last: Step) -> Record:
        """Compare the tally with the index, or with the plan if the run ends within the epoch."""
        if last.ends_epoch:
            positions, starts = self._samples, np.zeros_like(self._samples)
            stops = self._lengths[positions].astype(np.int64)
        else:
            planned = [
                span for row in range(last.micro_batches[-1].stop) for span in last.rows[row]
            ]
            positions, starts, stops = np.array(planned, np.int64).T
        tally = self.state()["tally"].numpy()
        self._tally[:] = 0
        surplus = tally[:-1].copy()
        np.subtract.at(surplus, positions, stops - starts)
        return {
            "epoch": last.epoch,
            "complete": last.ends_epoch,
            "expected": int((stops - starts).sum()),
            "used": int(tally[:-1].sum()),
            "missing": int(-surplus[surplus < 0].sum()),
            "repeated": int(surplus[surplus > 0].sum()),
            "misplaced": bool(tally[-1] != _mark(positions, starts, stops)),
        }

    @staticmethod
    def verdict(epochs: list[Record], unit: str) -> Record:
        def total(key: str) -> int:
            return sum(epoch[key] for epoch in epochs)

        faults = total("missing") + total("repeated")
        detail = (
            f"{total('used'):,} of {total('expected'):,} {unit} used up to epoch {len(epochs)}; "
            f"{total('missing'):,} missing, {total('repeated'):,} repeated"
        )
        if not faults and (faults := total("misplaced")):
            detail += ", but some were used in place of others"
        return verdict("exactly_once", faults, 0, detail)
