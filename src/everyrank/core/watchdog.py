"""Ends a job that has stopped making progress, and names the rank that holds it up."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

_WAIT_FOR_ANSWERS_S = 3.0
_PATIENCE_S = 3600.0
_WAITING_IN = ("torch/distributed/", "torch/nn/parallel/", "everyrank/parallel/ranks.py")


class RankState(NamedTuple):
    state: str
    """`waiting`, `backward` (where it may be waiting) or `busy`."""
    line: str
    collectives: dict[str, int]
    """How many it has started in each of its groups."""


def longest_wait(stall_timeout: float) -> float:
    """Return the seconds that rank 0 gets for a checkpoint, an export or the set-up."""
    return max(stall_timeout, _PATIENCE_S)


def _where_main_thread_is() -> tuple[str, str]:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = max(n for n, frame in enumerate(stack) if "/torch/" not in frame.filename)
    inner = [frame.filename for frame in stack[own:]]
    if any(part in name for name in inner for part in _WAITING_IN):
        state = "waiting"
    else:
        state = "backward" if any("torch/autograd/" in name for name in inner) else "busy"
    return state, f"{stack[own].filename}, line {stack[own].lineno}"


def stuck_ranks(ranks: list[RankState | None]) -> list[str]:
    """Name the ranks that others wait for.

    The line alone would mislead: on a GPU, a collective returns at once, and the rank then waits
    at whichever later line needs a result. So a rank that has started a collective which another
    member has not is waiting, wherever it stands.
    """
    answers = {rank: found for rank, found in enumerate(ranks) if found}
    if silent := [rank for rank in range(len(ranks)) if rank not in answers]:
        return [f"rank {rank} is stuck and does not answer" for rank in silent]
    awaited = {
        rank: own
        for rank, own in answers.items()
        if all(
            started <= other.collectives.get(group, started)
            for group, started in own.collectives.items()
            for other in answers.values()
        )
    }
    for state in ("busy", "backward"):
        if stuck := {rank: own for rank, own in awaited.items() if own.state == state}:
            return [f"rank {rank} is stuck at {own.line}" for rank, own in stuck.items()]
    return [f"rank {rank} waits at {own.line}" for rank, own in (awaited or answers).items()]


class Watchdog:
    """While active, expects a `heartbeat` of some rank at least once in `timeout` seconds."""

    def __init__(self, store: Any, groups: list[Any], timeout: float) -> None:
        self._store, self._groups, self._timeout = store, groups, timeout
        self._done = threading.Event()
        self._has_heartbeat = True

    def heartbeat(self) -> None:
        self._has_heartbeat = True

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Allow for work that sends no heartbeats."""
        usual, self._timeout = self._timeout, longest_wait(self._timeout)
        try:
            yield
        finally:
            self.heartbeat()
            self._timeout = usual

    def __enter__(self) -> None:
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        beats, woke = 0, time.monotonic()
        last_progress = woke
        while not self._done.wait(1):
            timeout = self._timeout
            slept, woke = time.monotonic() - woke, time.monotonic()
            own, self._has_heartbeat = self._has_heartbeat, False
            before, beats = beats, self._store.add("beats", int(own))
            # A long sleep means that the whole process was suspended, as a cluster may do.
            if beats != before or slept > timeout:
                last_progress = woke
            if woke - last_progress > timeout or self._store.check(["stalled"]):
                self._report_and_exit(timeout)

    def _report_and_exit(self, timeout: float) -> None:
        collectives = {
            str(dist.get_process_group_ranks(group)) + group.group_name: (
                group._get_sequence_number_for_group()
            )
            for group in self._groups
        }
        own = RankState(*_where_main_thread_is(), collectives)
        self._store.set("stalled", "")
        self._store.set(f"stalled/{dist.get_rank()}", json.dumps(own))
        time.sleep(_WAIT_FOR_ANSWERS_S)
        keys = [f"stalled/{rank}" for rank in range(dist.get_world_size())]
        found = [
            RankState(*json.loads(self._store.get(key))) if self._store.check([key]) else None
            for key in keys
        ]
        sys.stderr.write(
            f"error: no progress for {timeout:g} s: {'; '.join(stuck_ranks(found))}. "
            "If it is only slow, raise stall_timeout.\n"
        )
        sys.stderr.flush()
        os._exit(1)
