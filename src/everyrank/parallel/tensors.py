"""Treats plain and distributed tensors alike."""

import sys
from typing import Any

from torch import Tensor, nn


def is_distributed(tensor: Tensor) -> bool:
    # Importing DTensor takes a second, and until something has, no tensor can be one.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Return the whole tensor. For a distributed one, every rank has to call this."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def from_local_part(part: Tensor, like: Any) -> Tensor:
    if not is_distributed(like):
        return part
    return type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def from_whole(tensor: Tensor, like: Any) -> Tensor:
    """Return a copy of the tensor on `like`'s device, cut up as `like` is."""
    copy = tensor.to(like.device, copy=True)
    if not is_distributed(like):
        return copy
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(copy, like.device_mesh, like.placements, src_data_rank=None)


def _cuts(tensor: Any) -> list[tuple[str, int, int]]:
    """Return the mesh axis, the tensor dimension and this rank's part, for each cut."""
    if not is_distributed(tensor):
        return []
    mesh = tensor.device_mesh
    return [
        (axis, placement.dim, mesh.get_local_rank(axis))
        for axis, placement in zip(mesh.mesh_dim_names, tensor.placements, strict=True)
        if not placement.is_replicate()
    ]


def part_number(tensor: Tensor) -> dict[str, int]:
    """Say which part this rank holds, by mesh axis. Ranks with one answer are replicas."""
    return {axis: part for axis, _, part in _cuts(tensor)}


def placement(tensor: Tensor) -> str:
    cuts = [f"Shard({dimension}) over {axis}" for axis, dimension, _ in _cuts(tensor)]
    return ", ".join(cuts) or "Replicate"


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that belong in a state dict, which leaves out caches."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
