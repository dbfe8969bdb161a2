"""The ranks that share a sum."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None
"""None stands for this process alone."""
Waiting = Callable[[], AbstractContextManager[object]]
"""Entered around each collective, for a caller that times them."""


def add_up(values: torch.Tensor, group: Group, waiting: Waiting = nullcontext) -> torch.Tensor:
    """Sum a tensor in place over a group: on the GPU under NCCL, and else in host memory."""
    if group is not None and group.size() > 1:
        backend = dist.get_backend(group)
        stays = values.is_cuda and "nccl" in backend
        with waiting():
            carried = values if stays else values.to("cuda" if backend == "nccl" else "cpu")
            dist.all_reduce(carried, group=group)
            values.copy_(carried)
    return values
