"""Joining the process group, and the collectives that a step is built from."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")
Group = dist.ProcessGroup | None
"""None stands for this process alone."""
CommTimer = Callable[[], AbstractContextManager[object]]
"""Entered around each collective, for a caller that times them."""
Counts = NDArray[np.int64]
"""Small numbers on the host, which ranks all-reduce."""


_PEER_IS_GONE = ("Connection closed by peer", "Connection reset by peer", "gloo/transport")


def is_lost_peer(error: BaseException) -> bool:
    """gloo raises a bare RuntimeError, and NCCL and the store a DistError."""
    is_of_gloo = isinstance(error, RuntimeError) and any(s in str(error) for s in _PEER_IS_GONE)
    return is_of_gloo or isinstance(error, dist.DistError)


def group_size(group: Group) -> int:
    return 1 if group is None else group.size()


def launched_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def shares_a_gpu(device: torch.device) -> bool:
    on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return device.type == "cuda" and on_this_node > torch.cuda.device_count()


def init_process_group(
    device: torch.device, timeout: timedelta | None = None, join_within: timedelta | None = None
) -> None:
    """Join the ranks that torchrun has started, or form a group of this process alone."""
    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if device.type == "cuda" and not shares_a_gpu(device) else "gloo"
    timeout = timeout or dist.default_pg_timeout
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=join_within or timeout))
    else:
        store, rank, size = dist.HashStore(), 0, 1
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    # NCCL connects at a group's first collective, and waits for the other ranks on the store.
    store.set_timeout(timeout)


def all_gather_object(value: T, group: Group, waiting: CommTimer = nullcontext) -> list[T]:
    """Return every rank's value, by rank."""
    gathered = [value] * group_size(group)
    if len(gathered) > 1:
        with waiting():
            dist.all_gather_object(gathered, value, group=group)
    return gathered


def to_comm_device(values: Tensor, group: Group) -> Tensor:
    """Return a tensor where the group can send it: on the GPU under NCCL, and else on the host."""
    backend = dist.get_backend(group)
    if values.is_cuda and "nccl" in backend:
        return values
    return values.to("cuda" if backend == "nccl" else "cpu")


def all_reduce_async(values: Tensor, group: Group) -> Callable[[], object]:
    """Begin to sum a tensor in place over a group. Call the result to wait for it."""
    if group_size(group) == 1:
        return lambda: None
    sent = to_comm_device(values, group)
    work = dist.all_reduce(sent, group=group, async_op=True)

    def wait() -> None:
        work.wait()
        if sent is not values:
            values.copy_(sent)

    return wait


def all_reduce(
    values: Tensor, group: Group, waiting: CommTimer = nullcontext, op: Any = dist.ReduceOp.SUM
) -> Tensor:
    """Reduce a tensor in place over a group."""
    if group_size(group) > 1:
        with waiting():
            sent = to_comm_device(values, group)
            dist.all_reduce(sent, op, group=group)
            values.copy_(sent)
    return values


def all_reduce_counts(parts: Sequence[Any], group: Group, waiting: CommTimer) -> list[Counts]:
    """Sum several lists of whole numbers or flags over a group, in one collective."""
    joined = np.concatenate([np.asarray(part, np.int64) for part in parts])
    all_reduce(torch.from_numpy(joined), group, waiting)
    return np.split(joined, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))
