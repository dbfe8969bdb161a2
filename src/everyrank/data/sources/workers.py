"""Spreads work over processes, and gives the results back in order."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from everyrank.utils.errors import DataError

T = TypeVar("T")
R = TypeVar("R")
_work: Callable[[list[Any]], Any]


def _adopt(work: Callable[[list[Any]], Any]) -> None:
    global _work
    _work = work


def _do(entries: list[Any]) -> Any:
    return _work(entries)


def in_order(
    work: Callable[[list[T]], R], inputs: Iterable[T], batch: int, cores: int
) -> Iterator[R]:
    """Yield `work` of each batch of inputs. Only a few batches are in memory at a time."""
    remaining = iter(inputs)
    batches = iter(lambda: list(itertools.islice(remaining, batch)), [])
    first = list(itertools.islice(batches, max(1, cores)))
    if len(first) < 2:
        yield from map(work, itertools.chain(first, batches))
        return
    # A forked process inherits `work`, so it may be a closure over anything.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(first), fork, _adopt, (work,)) as pool:
        pending: deque[Future[R]] = deque()
        try:
            for entries in itertools.chain(first, batches):
                pending.append(pool.submit(_do, entries))
                if len(pending) > 2 * cores:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool as error:
            raise DataError(
                "a process that read the source was killed or crashed, most likely for lack of "
                "memory. Run again with fewer cores, or with more memory."
            ) from error
