"""Prepares micro-batches in order, here or ahead of time in worker processes."""

import pickle
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from everyrank.utils.errors import TrainingError, describe

T = TypeVar("T")
Place = tuple[int, int]
"""A step, and a micro-batch's slot in it."""


class _InWorker(Dataset):
    def __init__(self, prepare: Callable[[int, int], Any]) -> None:
        self._prepare, self._has_tried = prepare, False

    def __getitem__(self, place: Place) -> Any:
        prepared = self._prepare(*place)
        if not self._has_tried:  # The queue would drop it, and the step would wait for ever.
            try:
                pickle.dumps(prepared)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise TrainingError(
                    f"a worker cannot send this batch ({describe(error)}). Set workers to 0."
                ) from error
            self._has_tried = True
        return prepared


def _as_it_is(prepared: T) -> T:
    return prepared


def feed(
    prepare: Callable[[int, int], T],
    places: Iterable[Place],
    workers: int,
    ahead: int,
    in_each_worker: Callable[[int], None] | None = None,
) -> Generator[T, None, None]:
    """Yield what `prepare` makes of each place. It has to seed the generators itself.

    Workers keep about `ahead` micro-batches ready. They end when this generator is closed.
    """
    if not workers:
        yield from (prepare(*place) for place in places)
        return
    if torch.get_num_threads() > 1:
        raise TrainingError(
            "a worker has one thread, and could round otherwise than a rank with more. "
            "Set threads to 1, or workers to 0."
        )
    yield from DataLoader(
        _InWorker(prepare),
        batch_size=None,
        sampler=places,
        num_workers=workers,
        collate_fn=_as_it_is,
        prefetch_factor=max(2, -(-ahead // workers)),
        worker_init_fn=in_each_worker,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
