"""Finds the GPUs without importing torch, and lends them to one job at a time."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from everyrank.errors import StudyError
from everyrank.progress import say


def _uuids() -> dict[str, str]:
    """Return each GPU's UUID by its number."""
    if shutil.which("nvidia-smi") is None:
        return {}
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    cards = [line for line in listing.splitlines() if line.startswith("GPU ")]
    return {str(n): line.rpartition("UUID: ")[2].rstrip(")") for n, line in enumerate(cards)}


@cache
def visible_gpus() -> tuple[str, ...]:
    """Return the ids that CUDA_VISIBLE_DEVICES allows, or all."""
    present = _uuids()
    if not present or "CUDA_VISIBLE_DEVICES" not in os.environ:
        return tuple(present)
    allowed = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry not in present and not entry.startswith(("GPU-", "MIG-")):
            break  # As CUDA does: nothing after an invalid entry counts.
        allowed.append(entry)
    return tuple(dict.fromkeys(allowed))


def ranks_that_fit(wanted: int, tensor_parallel: int, gpus: int) -> int:
    """Give up data-parallel ranks that have no GPU. Tensor-parallel ones cannot be given up."""
    return max(1, min(wanted, gpus) // tensor_parallel) * tensor_parallel


@contextmanager
def lease(count: int) -> Iterator[list[str]]:
    """Wait for `count` free GPUs. The leases are file locks, which end when their process does."""
    if count > len(visible_gpus()):
        raise StudyError(f"this job needs {count} GPUs, and {len(visible_gpus())} are visible")
    folder = Path(tempfile.gettempdir(), f"everyrank-gpus-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    # By UUID: where a scheduler hides other jobs' GPUs, each job's first one has the number 0.
    uuids, announced = _uuids(), False
    locks = {
        gpu: FileLock(folder / uuids.get(gpu, gpu).replace("/", "_")) for gpu in visible_gpus()
    }
    while True:
        with ExitStack() as held:
            with FileLock(folder / "choosing"):
                taken = _take(locks, count, held)
                if len(taken) < count:
                    held.close()  # All or none, or two jobs could each wait for the other's.
            if len(taken) == count:
                yield taken
                return
        if not announced:
            say(f"waiting for {count} free GPUs")
            announced = True
        time.sleep(0.5)


def _take(locks: Mapping[str, BaseFileLock], count: int, held: ExitStack) -> list[str]:
    taken: list[str] = []
    for gpu, lock in locks.items():
        if len(taken) < count:
            try:
                held.enter_context(lock.acquire(blocking=False))
            except Timeout:
                continue  # Another job has it.
            taken.append(gpu)
    return taken
