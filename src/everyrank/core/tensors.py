"""Treats plain tensors, DTensors and complex tensors alike."""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    # Importing DTensor takes a second, and until something has, no tensor can be one.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def to_local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def from_local(part: Tensor, like: Any) -> Tensor:
    if not is_dtensor(like):
        return part
    return type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def assign(buffer: Tensor, values: Tensor) -> None:
    # A buffer made by `expand`, as position ids often are, can be written only where it is stored.
    stored = tuple(slice(None if stride else 1) for stride in buffer.stride())
    buffer[stored] = values[stored]


def assign_all(buffers: list[Tensor], values: list[Tensor]) -> None:
    """Write many tensors of one type in one operation."""
    if all(0 not in buffer.stride() for buffer in buffers) and buffers:
        torch._foreach_copy_(buffers, values)
    else:
        for buffer, value in zip(buffers, values, strict=True):
            assign(buffer, value)


def to_floats(values: Sequence[Any]) -> list[float]:
    """Turn numbers and tensors of one entry into floats, with one wait for the device."""
    numbers = list(values)
    by_type: dict[torch.dtype, list[int]] = defaultdict(list)
    for place, value in enumerate(values):
        if isinstance(value, Tensor) and not value.is_cpu and not is_dtensor(value):
            by_type[value.dtype].append(place)
    if by_type:
        stacks = [torch.stack([values[p].reshape(()) for p in same]) for same in by_type.values()]
        found = torch.cat([stack.double() for stack in stacks]).tolist()
        for place, number in zip(chain(*by_type.values()), found, strict=True):
            numbers[place] = number
    return [float(number) for number in numbers]


def checksum(tensor: Tensor) -> str:
    content = tensor.cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(content.view(-1).view(torch.uint8).numpy().data).hexdigest()
