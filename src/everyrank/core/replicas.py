"""Brings the ranks of a user's own script together, and checks that they stay alike."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from everyrank.core.distributed import Group, group_size, to_comm_device
from everyrank.core.tensors import assign, checksum


def join(device: torch.device) -> Group:
    """Return all ranks, after joining those that torchrun has started if nobody has."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Seeds and NCCL's messages go to the current one.
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # NCCL refuses two ranks on one card.
        has_own_gpu = device.type == "cuda" and on_this_node <= torch.cuda.device_count()
        dist.init_process_group("nccl" if has_own_gpu else "gloo")
    return dist.group.WORLD if dist.is_initialized() else None


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    found = (*model.parameters(), *model.buffers())
    return (tensor.detach() for tensor in found if tensor.layout == torch.strided)


def broadcast_model(model: nn.Module, group: Group) -> None:
    for tensor in _tensors(model) if group_size(group) > 1 else ():
        sent = to_comm_device(tensor.clone(memory_format=torch.contiguous_format), group)
        dist.broadcast(sent.view(-1).view(torch.uint8), src=0, group=group)
        assign(tensor, sent.to(tensor.device))


def differing(values: dict[str, Any], group: Group) -> list[str]:
    """Return the names under which the ranks have different values."""
    gathered = [values] * group_size(group)
    if len(gathered) > 1:
        dist.all_gather_object(gathered, values, group=group)
    return [name for name in values if any(other[name] != values[name] for other in gathered)]


def weights_hash(model: nn.Module) -> str:
    """Return a sha256 of a model's state dict, to compare runs by."""
    state = model.state_dict().items()
    lines = (f"{name} {checksum(value)}\n" for name, value in state if isinstance(value, Tensor))
    return hashlib.sha256("".join(lines).encode()).hexdigest()
