"""Gathers and describes the shards of a DTensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank.core.tensors import as_real, is_dtensor


def full_tensor(tensor: Any) -> Tensor:
    """Return the whole tensor. For a distributed one, every rank has to call this."""
    if not is_dtensor(tensor):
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


def _cuts(tensor: Any) -> list[tuple[str, int, int]]:
    """Return the mesh axis, the tensor dimension and this rank's part, for each cut."""
    if not is_dtensor(tensor):
        return []
    mesh = tensor.device_mesh
    return [
        (axis, placement.dim, mesh.get_local_rank(axis))
        for axis, placement in zip(mesh.mesh_dim_names, tensor.placements, strict=True)
        if not placement.is_replicate()
    ]


def shard_coordinates(tensor: Tensor) -> dict[str, int]:
    """Say which part this rank holds, by mesh axis. Ranks with one answer are replicas."""
    return {axis: part for axis, _, part in _cuts(tensor)}


def placement(tensor: Tensor) -> str:
    cuts = [f"Shard({dimension}) over {axis}" for axis, dimension, _ in _cuts(tensor)]
    return ", ".join(cuts) or "Replicate"


def box(tensor: Any, without: str | None = None) -> list[range]:
    """Return where this rank's part lies in the whole, or would `without` one axis's cut."""
    spans = [range(size) for size in tensor.shape]
    # Tensor parallelism cuts first, and FSDP then cuts what is left.
    for axis, dimension, part in reversed(_cuts(tensor)):
        if axis != without:
            mesh = tensor.device_mesh
            length = -(-len(spans[dimension]) // mesh.size(mesh.mesh_dim_names.index(axis)))
            spans[dimension] = spans[dimension][part * length : (part + 1) * length]
    return spans


def unsharded_shape(tensor: Tensor) -> torch.Size:
    """Return the shape that a rank would hold of this tensor without `shard_weights`."""
    return torch.Size(map(len, box(tensor, without="data")))


def norms_of(parts: list[Tensor]) -> Tensor:
    """Return each tensor's norm in float64. It does not depend on the others in the list."""
    if not parts:
        return torch.zeros(0, dtype=torch.float64)
    norms = torch._foreach_norm([as_real(part) for part in parts], 2, dtype=torch.float64)
    return torch.stack(norms)


def scale_all(parts: list[Tensor], factor: float) -> None:
    """As `mul_` would. On a CPU, the list form first rounds the factor to the tensors' type."""
    if all(part.dtype == torch.float32 for part in parts) and parts:
        torch._foreach_mul_(parts, factor)
    else:
        for part in parts:
            part.mul_(factor)
