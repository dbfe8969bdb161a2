"""Treats plain, distributed and complex tensors alike."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_distributed(tensor: Tensor) -> bool:
    # Importing DTensor takes a second, and until something has, no tensor can be one.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def from_local_part(part: Tensor, like: Any) -> Tensor:
    if not is_distributed(like):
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
