"""This process's place among the ranks, and the collectives that the rest of the code uses."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from everyrank.errors import TrainingError
from everyrank.launch.watchdog import Watchdog

T = TypeVar("T")
_GRACE_S = 60


def _device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise TrainingError("the study asks for CUDA, and torch sees no GPU. Set device: cpu")
    local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if local_rank >= gpus:
        raise TrainingError(f"there are more ranks on this machine than its {gpus} GPUs")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


class Ranks:
    """Joins the process group that torchrun describes, or forms one alone under plain Python."""

    def __init__(
        self, device: str = "cpu", tensor_parallel: int = 1, stall_timeout: float = 600
    ) -> None:
        self.device = _device(device)
        self.backend = "nccl" if device == "cuda" else "gloo"
        # The watchdog fires first, because it can name the stuck rank.
        timeout = timedelta(seconds=stall_timeout + _GRACE_S)
        if not dist.is_initialized():
            if "RANK" in os.environ:
                store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            else:
                store, rank, size = dist.HashStore(), 0, 1
            dist.init_process_group(
                self.backend, store=store, rank=rank, world_size=size, timeout=timeout
            )
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if self.size % tensor_parallel:
            raise TrainingError(
                f"{self.size} ranks cannot hold tensor_parallel: {tensor_parallel}. "
                f"Start it with: torchrun --standalone --nproc-per-node {tensor_parallel}"
            )
        self.data_size, self.tensor_size = self.size // tensor_parallel, tensor_parallel
        self.data_rank, self.tensor_rank = divmod(self.rank, tensor_parallel)
        self.mesh = init_device_mesh(
            device, (self.data_size, tensor_parallel), mesh_dim_names=("data", "tensor")
        )
        self.data_group = self.mesh.get_group("data")
        self.waited_s = 0.0
        store = dist.distributed_c10d._get_default_store()
        self.watchdog = Watchdog(store, self.rank, self.size, stall_timeout)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def _drain(self) -> None:
        """A GPU only queues its work, collectives too. Left so, the wait would fall elsewhere."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._drain()
        self.watchdog.beat()
        started = time.perf_counter()
        yield
        self._drain()
        self.waited_s += time.perf_counter() - started
        self.watchdog.beat()

    def add_up(self, values: torch.Tensor) -> torch.Tensor:
        """Sum a tensor in place over the data-parallel ranks."""
        if self.data_size > 1:
            with self._waiting():
                on_device = values.to(self.device)
                dist.all_reduce(on_device, group=self.data_group)
                values.copy_(on_device)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, by rank."""
        gathered: list[Any] = [value] * self.size
        if self.size > 1:
            with self._waiting():
                dist.all_gather_object(gathered, value)
        return gathered

    def gather_slots(self, mine: dict[int, T]) -> list[T]:
        """Return the values of all data-parallel ranks in slot order, whoever computed them."""
        slots = {
            slot: value
            for part in self.gather(mine if self.tensor_rank == 0 else {})
            for slot, value in part.items()
        }
        return [slots[slot] for slot in sorted(slots)]

    def from_leader(self, value: T) -> T:
        return self.gather(value)[0]
