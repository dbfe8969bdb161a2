"""Gives all ranks the same model, and checks that they stay alike."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from everyrank.core.distributed import Group, all_gather_object, group_size, to_comm_device
from everyrank.core.tensors import assign, checksum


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
    gathered = all_gather_object(values, group)
    return [name for name in values if any(other[name] != values[name] for other in gathered)]


def checksums(named: Iterable[tuple[str, Any]]) -> dict[str, str]:
    return {name: checksum(value.detach()) for name, value in named if isinstance(value, Tensor)}


def weights_hash(model: nn.Module) -> str:
    """Return a sha256 of a model's state dict, to compare runs by.

    A run's `weights_sha256` is another number: the checksum of its `model.safetensors`.
    """
    lines = (f"{name} {found}\n" for name, found in checksums(model.state_dict().items()).items())
    return hashlib.sha256("".join(lines).encode()).hexdigest()
