"""Ends a job that has stopped making progress, and names the rank that holds it up."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from everyrank.utils.errors import CAN_GO_ON

_WAIT_FOR_ANSWERS_S = 3.0
_ROLL_CALL_S = 6.0
_PATIENCE_S = 3600.0
_WAITING_IN = ("torch/distributed/", "torch/nn/parallel/", "everyrank/core/ranks.py")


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
        self.on_lost_rank: Callable[[], object] | None = None
        """Called from the watchdog's thread, which then ends this process."""
        self.is_told_to_stop = threading.Event()
        """torchrun says so too when a rank has died, and the others may be in a collective."""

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
        try:
            self._watch_until_done()
        except dist.DistError:
            self._leave("the job's first machine has gone", CAN_GO_ON)

    def _is_a_rank_silent(self) -> bool:
        """Those that live answer within a second, whatever their main threads do."""
        self._store.set("roll call", "")
        if self._done.wait(_ROLL_CALL_S):
            return False
        others = (rank for rank in range(dist.get_world_size()) if rank != dist.get_rank())
        return not self._store.check([f"present/{rank}" for rank in others])

    def _leave(self, message: str, status: int) -> None:
        sys.stderr.write(f"{message}\n")
        sys.stderr.flush()
        try:
            if status == CAN_GO_ON and self.on_lost_rank:
                self.on_lost_rank()
        except Exception:
            traceback.print_exc()
        os._exit(status)

    def _watch_until_done(self) -> None:
        beats, woke, has_called = 0, time.monotonic(), False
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
            is_calling = self.is_told_to_stop.is_set() and self.on_lost_rank and not has_called
            if is_calling or self._store.check(["roll call"]):
                self._store.set(f"present/{dist.get_rank()}", "")
            if is_calling:
                has_called = True
                if self._is_a_rank_silent():
                    self._leave(f"rank {dist.get_rank()}: another rank has gone", CAN_GO_ON)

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
        message = f"no progress for {timeout:g} s: {'; '.join(stuck_ranks(found))}."
        if all(found):
            self._leave(f"error: {message} If it is only slow, raise stall_timeout.", 1)
        self._leave(message, CAN_GO_ON)  # A rank that is frozen or cut off is as good as dead.
