"""Reads a rank's micro-batches in order, in this process or ahead of time in workers."""

import pickle
import signal
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from everyrank.core.fingerprints import content_crc
from everyrank.core.sampler import StepRows, StepSampler
from everyrank.utils.errors import TrainingError, describe


@dataclass
class MicroBatch:
    index: int
    """Its place among the step's micro-batches, on all ranks together."""
    rows: int
    """0 for padding, which a rank runs only to join collectives, and which leaves no trace."""
    spans: list[tuple[int, int, int]]
    """The key, start and stop of each part of a sample that it holds, for the ledger."""
    batch: Any
    count: float = 0
    """The number of terms in its loss."""
    crc: int = 0
    """Of the batch's content."""
    on_device: Any = None
    seconds: float = 0
    """What it took this rank to get it."""
    checksum: int = 0
    """Of its gradient, where the engine was asked for that."""


Read = Callable[[StepRows, int], MicroBatch]
"""Makes a step's micro-batch of this index. It has to seed the generators first."""


class _MicroBatches(Dataset):
    def __init__(self, sampler: StepSampler, read: Read, in_worker: bool) -> None:
        self._sampler, self._read, self._has_to_pickle = sampler, read, in_worker

    def __getitem__(self, place: tuple[int, int]) -> MicroBatch:
        micro = self._read(self._sampler.step(place[0]), place[1])
        micro.crc = content_crc(micro.batch)
        if self._has_to_pickle:  # The queue would drop it, and the step would wait for ever.
            try:
                pickle.dumps(micro)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise TrainingError(
                    f"a worker cannot send this batch ({describe(error)}). Set workers to 0."
                ) from error
            self._has_to_pickle = False
        return micro


def _ignore_signals(_: int) -> None:
    """A rank that is told to stop still needs its workers, to finish the step."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


class Prefetcher:
    """Call `fetch` for each step in turn. Workers keep about one step ready, until `close`.

    `indices` gives the indices of the micro-batches that this rank reads in a step.
    """

    def __init__(
        self,
        sampler: StepSampler,
        read: Read,
        indices: Callable[[int], range],
        first_step: int,
        workers: int,
        workers_ignore_signals: bool = False,
    ) -> None:
        self._indices, self._workers = indices, workers
        self._init_worker = _ignore_signals if workers_ignore_signals else None
        numbers = range(first_step, sampler.steps + 1)
        places = ((number, index) for number in numbers for index in indices(number))
        self._loader = self._load(_MicroBatches(sampler, read, workers > 0), places)

    def _load(
        self, dataset: _MicroBatches, places: Iterable[tuple[int, int]]
    ) -> Generator[MicroBatch, None, None]:
        if not self._workers:
            yield from map(dataset.__getitem__, places)
            return
        if torch.get_num_threads() > 1:
            raise TrainingError(
                "a worker has one thread, and could round differently from a rank with more. "
                "Set threads to 1, or workers to 0."
            )
        yield from DataLoader(
            dataset,
            batch_size=None,
            sampler=places,
            num_workers=self._workers,
            collate_fn=lambda micro: micro,
            prefetch_factor=max(2, -(-len(self._indices(1)) // self._workers)),
            worker_init_fn=self._init_worker,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )

    def fetch(self, step: int) -> Generator[MicroBatch, None, None]:
        for _ in self._indices(step):
            started = time.perf_counter()
            micro = next(self._loader)
            micro.seconds = time.perf_counter() - started
            yield micro

    def close(self) -> None:
        self._loader.close()
