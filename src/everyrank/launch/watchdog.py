"""Ends a job that has stopped making progress, and names the rank that holds it up."""

import os
import sys
import threading
import time
import traceback
from typing import Any

_CONFERENCE_S = 3.0
_WAITING_IN = ("torch/distributed/", "torch/nn/parallel/", "everyrank/parallel/ranks.py")


def _where_main_thread_is() -> str:
    """Return `waiting`, `backward` (where it may be waiting) or `busy`, and the line."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = max(n for n, frame in enumerate(stack) if "/torch/" not in frame.filename)
    inner = [frame.filename for frame in stack[own:]]
    if any(part in name for name in inner for part in _WAITING_IN):
        state = "waiting"
    else:
        state = "backward" if any("torch/autograd/" in name for name in inner) else "busy"
    return f"{state} {stack[own].filename}, line {stack[own].lineno}"


class Watchdog:
    """While active, expects `beat` at least once in `timeout` seconds."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._done = threading.Event()
        self.beat()

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def __enter__(self) -> None:
        self.beat()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        woke = time.monotonic()
        while not self._done.wait(1):
            slept, woke = time.monotonic() - woke, time.monotonic()
            if slept > self._timeout:
                self.beat()  # The whole process was suspended, as a laptop or a cluster may do.
            if woke - self._last_beat > self._timeout or self._store.check(["stalled"]):
                self._store.set("stalled", "")
                self._store.set(f"stalled/{self._rank}", _where_main_thread_is())
                time.sleep(_CONFERENCE_S)
                sys.stderr.write(f"error: {self._diagnosis()}\n")
                sys.stderr.flush()
                os._exit(1)

    def _diagnosis(self) -> str:
        suspects: dict[str, list[str]] = {"silent": [], "busy": [], "backward": [], "waiting": []}
        for rank in range(self._size):
            if self._store.check([f"stalled/{rank}"]):
                state, _, line = self._store.get(f"stalled/{rank}").decode().partition(" ")
                suspects[state].append(f"rank {rank} is stuck at {line}")
            else:
                suspects["silent"].append(f"rank {rank} is stuck and does not answer")
        culprits = next(filter(None, suspects.values()))
        return (
            f"no progress for {self._timeout:g} s: {'; '.join(culprits)}. "
            "If it is only slow, raise stall_timeout."
        )
