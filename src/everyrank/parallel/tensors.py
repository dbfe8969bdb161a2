"""Gathers, splits and describes the parts that ranks hold of a tensor."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from everyrank.exact.tensors import is_distributed


def whole(tensor: Any) -> Tensor:
    """Return the whole tensor. For a distributed one, every rank has to call this."""
    if not is_distributed(tensor):
        return tensor
    over_gloo = dist.get_backend(tensor.device_mesh.get_group(0)) == "gloo"
    return (on_host(tensor) if over_gloo else tensor).full_tensor().to(tensor.device)


def on_host(tensor: Any) -> Any:
    """Ranks that share a GPU talk over gloo, which gathers reliably only in host memory."""
    mesh = tensor.device_mesh
    groups = mesh.get_all_groups() if mesh.ndim > 1 else mesh.get_group()
    host = type(mesh).from_group(groups, "cpu", mesh.mesh, mesh_dim_names=mesh.mesh_dim_names)
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    return type(tensor).from_local(tensor.to_local().cpu(), host, tensor.placements, **layout)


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
