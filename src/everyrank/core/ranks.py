"""This process's place among the ranks, and the collectives that the rest of the code uses."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from everyrank.core.distributed import (
    Group,
    all_gather_object,
    all_reduce,
    group_size,
    init_process_group,
    shares_a_gpu,
)
from everyrank.core.watchdog import Watchdog, longest_wait
from everyrank.utils.errors import EveryrankError, TrainingError

T = TypeVar("T")
_GRACE_S = 60


def _device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise TrainingError("the study asks for CUDA, and torch sees no GPU. Set device: cpu")
    number = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


class Ranks:
    """Joins the process group that torchrun describes, or forms one alone under plain Python."""

    def __init__(
        self, device: str = "cpu", tensor_parallel: int = 1, stall_timeout: float = 600
    ) -> None:
        self.device = _device(device)
        self.share_a_gpu = shares_a_gpu(self.device)
        # The watchdog fires first, because it can name the stuck rank.
        self._timeout = timedelta(seconds=longest_wait(stall_timeout) + _GRACE_S)
        if not dist.is_initialized():
            join_within = timedelta(seconds=stall_timeout + _GRACE_S)
            init_process_group(self.device, self._timeout, join_within)
        self.backend = str(dist.get_backend())
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if self.size % tensor_parallel:
            raise TrainingError(
                f"{self.size} ranks cannot hold tensor_parallel: {tensor_parallel}. "
                f"Start it with: torchrun --standalone --nproc-per-node {tensor_parallel}"
            )
        self.dp_size, self.tp_size = self.size // tensor_parallel, tensor_parallel
        self.dp_rank, self.tp_rank = divmod(self.rank, tensor_parallel)
        self._grid = torch.arange(self.size).view(self.dp_size, self.tp_size)
        self.world_group: Any = dist.group.WORLD
        self.dp_group: Any = self.world_group
        self.tp_group: Any = None
        if tensor_parallel > 1:
            self.dp_group = self._own_group(self._grid.T)
            self.tp_group = self._own_group(self._grid)
        self.waited_s = 0.0
        store = dist.distributed_c10d._get_default_store()
        groups = [group for group in (dist.group.WORLD, self.dp_group, self.tp_group) if group]
        self.watchdog = Watchdog(store, groups, stall_timeout)

    def _own_group(self, members: torch.Tensor) -> Any:
        """Make a group of each row. Those of `init_device_mesh` would have torch's own timeout."""
        return dist.new_subgroups_by_enumeration(members.tolist(), timeout=self._timeout)[0]

    @cached_property
    def mesh(self) -> DeviceMesh:
        """Has the axis `data`, and under tensor parallelism `tensor`."""
        if self.tp_group is None:
            return DeviceMesh.from_group(self.dp_group, self.device.type, mesh_dim_names=("data",))
        groups, names = [self.dp_group, self.tp_group], ("data", "tensor")
        return DeviceMesh.from_group(groups, self.device.type, self._grid, mesh_dim_names=names)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.watchdog.heartbeat()
        started = time.perf_counter()
        yield
        self.waited_s += time.perf_counter() - started
        self.watchdog.heartbeat()

    def all_reduce(self, values: torch.Tensor, group: Group = None) -> torch.Tensor:
        """Sum a tensor in place over a group: by default, over the data-parallel ranks."""
        return all_reduce(values, group or self.dp_group, self.waiting)

    def all_gather(self, values: torch.Tensor, group: Group) -> torch.Tensor:
        """Join the equally long lists of numbers of a group's ranks, in their order."""
        joined = values.new_zeros(group_size(group), len(values))
        joined[group.rank() if group else 0] = values
        return all_reduce(joined, group, self.waiting).flatten()

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, by rank."""
        return all_gather_object(value, self.world_group, self.waiting)

    def gather_in_order(self, mine: dict[int, T]) -> list[T]:
        """Give rank 0 the values of all data-parallel ranks by their keys, and others none."""
        parts: list[Any] = [mine if self.tp_rank == 0 else {}] * self.size
        if self.size > 1:
            with self.waiting():
                dist.gather_object(parts[0], parts if self.is_rank_zero else None, dst=0)
        joined = {key: value for part in parts for key, value in part.items()}
        return [joined[key] for key in sorted(joined)] if self.is_rank_zero else []

    def on_each(self, work: Callable[[], T], takes_part: bool = True) -> list[T | None]:
        """Have ranks do something slow. All get every result, or else the first error."""
        outcome: Any = None
        with self.watchdog.patient():
            try:
                outcome = work() if takes_part else None
            except EveryrankError as error:
                outcome = error
            outcomes = self.all_gather_object(outcome)
        for outcome in outcomes:
            if isinstance(outcome, EveryrankError):
                raise outcome
        return outcomes

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Have rank 0 do something slow while the others wait. All get its result or error."""
        return cast(T, self.on_each(work, self.is_rank_zero)[0])

    def in_turn(self, work: Callable[[], T]) -> T:
        """Have the ranks of each machine do something one after another, to spare its memory."""
        made: list[T] = []
        own_turn = int(os.environ.get("LOCAL_RANK", self.rank))
        for turn in range(max(self.all_gather_object(own_turn)) + 1):
            self.on_each(lambda: made.append(work()), turn == own_turn)
        return made[0]
