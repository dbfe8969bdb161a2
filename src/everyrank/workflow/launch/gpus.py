"""Finds the GPUs without importing torch, and lends them to one job at a time."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from everyrank.utils.errors import StudyError
from everyrank.utils.progress import echo


class _Gpu(NamedTuple):
    model: str
    uuid: str
    instances: list[str]
    """The UUIDs of its MIG instances, if it is divided."""


def _installed_gpus() -> dict[str, _Gpu]:
    """Return the GPUs by the numbers that nvidia-smi gives them."""
    if shutil.which("nvidia-smi") is None:
        return {}
    installed: list[_Gpu] = []
    for line in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.split(
        "\n"
    ):
        if device := re.fullmatch(r"GPU \d+: (.*) \(UUID: (.*)\)", line):
            installed.append(_Gpu(device[1], device[2], []))
        elif instance := re.fullmatch(r"\s+MIG .*\(UUID: (.*)\)", line):
            installed[-1].instances.append(instance[1])
    return {str(number): device for number, device in enumerate(installed)}


def _allowed(installed: dict[str, _Gpu]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(installed)
    allowed = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry not in installed and not entry.startswith(("GPU-", "MIG-")):
            break  # As CUDA does: nothing after an invalid entry counts.
        allowed.append(entry)
    by_speed = os.environ.get("CUDA_DEVICE_ORDER") == "FASTEST_FIRST"
    if (
        by_speed
        and len({device.model for device in installed.values()}) > 1
        and installed.keys() & allowed
    ):
        raise StudyError(
            "with CUDA_DEVICE_ORDER=FASTEST_FIRST, the numbers in CUDA_VISIBLE_DEVICES are not "
            "those of nvidia-smi. Unset it, or list the UUIDs that nvidia-smi -L prints."
        )
    return allowed


def _gpu_named(entry: str, installed: dict[str, _Gpu]) -> _Gpu | None:
    by_uuid = (device for device in installed.values() if device.uuid.startswith(entry))
    return installed.get(entry) or next(by_uuid, None)


@cache
def visible_gpus() -> tuple[str, ...]:
    """Return the ids that CUDA_VISIBLE_DEVICES allows. A divided GPU stands for its instances."""
    installed, visible = _installed_gpus(), []
    for entry in _allowed(installed) if installed else ():
        device = _gpu_named(entry, installed)
        visible += device.instances if device and device.instances else [entry]
    return tuple(dict.fromkeys(visible))


def most_for_one_job() -> int:
    """CUDA shows a process only one MIG instance, and NCCL cannot join two."""
    gpus = visible_gpus()
    return 1 if any(gpu.startswith("MIG-") for gpu in gpus) else len(gpus)


def environment_for(gpus: Sequence[str]) -> dict[str, str]:
    """By default CUDA counts GPUs from the fastest, and nvidia-smi by their place on the bus."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def ranks_that_fit(wanted: int, tensor_parallel: int, gpus: int) -> int:
    """Give up data-parallel ranks that have no GPU. Tensor-parallel ones share a GPU."""
    return max(1, min(wanted, gpus) // tensor_parallel) * tensor_parallel


@contextmanager
def lease(count: int) -> Iterator[list[str]]:
    """Wait for `count` free GPUs. The leases are file locks, which end when their process does."""
    if count > len(visible_gpus()):
        raise StudyError(f"this job needs {count} GPUs, and {len(visible_gpus())} are visible")
    folder = Path(tempfile.gettempdir(), f"everyrank-gpus-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    # By UUID: where a scheduler hides other jobs' GPUs, each job's first one has the number 0.
    installed, locks, announced = _installed_gpus(), {}, False
    for gpu in visible_gpus():
        device = _gpu_named(gpu, installed)
        locks[gpu] = FileLock(folder / (device.uuid if device else gpu).replace("/", "_"))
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
            echo(f"waiting for {count} free GPUs")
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
