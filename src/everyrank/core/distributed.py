"""The ranks that share a sum."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

Group = dist.ProcessGroup | None
"""None stands for this process alone."""
Waiting = Callable[[], AbstractContextManager[object]]
"""Entered around each collective, for a caller that times them."""
Counts = NDArray[np.int64]
"""Small numbers on the host, which ranks add up."""


def group_size(group: Group) -> int:
    return 1 if group is None else group.size()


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


def all_reduce(values: Tensor, group: Group, waiting: Waiting = nullcontext) -> Tensor:
    """Sum a tensor in place over a group."""
    if group_size(group) > 1:
        with waiting():
            sent = to_comm_device(values, group)
            dist.all_reduce(sent, group=group)
            values.copy_(sent)
    return values


def all_reduce_counts(parts: Sequence[Any], group: Group, waiting: Waiting) -> list[Counts]:
    """Sum several lists of whole numbers or flags over a group, in one collective."""
    joined = np.concatenate([np.asarray(part, np.int64) for part in parts])
    all_reduce(torch.from_numpy(joined), group, waiting)
    return np.split(joined, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))
