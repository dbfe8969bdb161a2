"""Applies a tensor-parallel plan so that each linear layer is a fixed number of products."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from everyrank.core.tensors import to_local
from everyrank.strategies.slices.activations import Sliced, for_each_slice, patch_autograd_functions
from everyrank.strategies.slices.collectives import (
    GatherFeatures,
    Slicing,
    SplitFeatures,
    SumOfSlices,
)
from everyrank.utils.errors import StudyError

_ALIGNMENT = 64


class _Style(NamedTuple):
    dimension: int
    """Of the weight: 0 cuts the output features, as `ColwiseParallel` does, and 1 the inputs."""
    gathers_output: bool = False


def _style_of(given: Any, name: str) -> _Style:
    kind = type(given).__name__
    if kind == "ColwiseParallel":
        return _Style(0, given.output_layouts[0].is_replicate())
    if kind == "RowwiseParallel" and given.output_layouts[0].is_replicate():
        return _Style(1)
    raise StudyError(
        f"tensor_slices: the plan splits {name} by {kind}. Only ColwiseParallel, and "
        "RowwiseParallel with a replicated output, can be sliced."
    )


def _matches(name: str, pattern: str) -> bool:
    """As in `parallelize_module`, part by part. A pattern that starts with `**.` may lie deeper."""
    parts, wanted = name.split("."), pattern.split(".")
    if wanted[0] == "**":
        wanted = wanted[1:]
        parts = parts[-len(wanted) :]
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _linear_layers(model: nn.Module, plan: Mapping[str, Any]) -> Iterator[tuple[str, Any, _Style]]:
    for name, module in model.named_modules():
        for given in [style for pattern, style in plan.items() if _matches(name, pattern)][:1]:
            style, inner = _style_of(given, name), {name: module}
            if hasattr(module, "lora_A"):  # Of its two factors, one has the features that are cut.
                factor = "lora_A" if style.dimension else "lora_B"
                parts = ["base_layer", *(f"{factor}.{key}" for key in getattr(module, factor))]
                inner = {f"{name}.{part}": module.get_submodule(part) for part in parts}
            yield from ((path, layer, style) for path, layer in inner.items())


def _cut(weight: Tensor, dimension: int, parts: int) -> list[Tensor]:
    """A matrix product rounds by its operands' strides and alignment, so those are made equal."""
    return [
        part
        if part.is_contiguous() and not part.data_ptr() % _ALIGNMENT
        else part.clone(memory_format=torch.contiguous_format)
        for part in to_local(weight).chunk(parts, dimension)
    ]


def _column_wise(layer: nn.Linear, style: _Style, slicing: Slicing, inputs: Any) -> Any:
    if isinstance(inputs, Sliced):
        inputs = GatherFeatures.apply(slicing, *inputs.parts)
    parts = len(slicing.local)
    biases = [None] * parts if layer.bias is None else _cut(layer.bias, 0, parts)
    operands = (for_each_slice(inputs, slicing), _cut(layer.weight, 0, parts), biases)
    outputs = list(map(functional.linear, *operands))
    if style.gathers_output:
        return GatherFeatures.apply(slicing, *outputs)
    return Sliced(outputs, slicing)


def _row_wise(layer: nn.Linear, style: _Style, slicing: Slicing, inputs: Any) -> Tensor:
    parts = inputs.parts if isinstance(inputs, Sliced) else SplitFeatures.apply(slicing, inputs)
    products = map(functional.linear, parts, _cut(layer.weight, 1, len(parts)))
    total = SumOfSlices.apply(slicing, *products)
    return total if layer.bias is None else total + layer.bias.to(total.dtype)


def _refuse_unfit(name: str, layer: Any, style: _Style, count: int, uses: list[int]) -> None:
    if type(layer).forward is not nn.Linear.forward:
        problem = f"is a {type(layer).__name__}, and only nn.Linear can be sliced"
    elif uses.count(id(layer.weight)) > 1:
        problem = "shares its weight with another layer"
    elif (size := layer.weight.shape[style.dimension]) % count:
        problem = f"has {size} features to split, which {count} does not divide"
    else:
        return
    raise StudyError(f"tensor_slices: {name} {problem}. Change the count, or the plan.")


def slice_model(
    model: nn.Module, plan: Mapping[str, Any], slicing: Slicing, mesh: DeviceMesh | None
) -> dict[str, int]:
    """Return the dimension along which each weight is sliced. With a mesh, they become DTensors."""
    patch_autograd_functions()
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    dimensions = {}
    for name, layer, style in list(_linear_layers(model, plan)):
        _refuse_unfit(name, layer, style, slicing.count, uses)
        layer.forward = partial(
            _row_wise if style.dimension else _column_wise, layer, style, slicing
        )
        has_sliced_bias = layer.bias is not None and not style.dimension
        for key in ("weight", "bias") if has_sliced_bias else ("weight",):
            dimensions[f"{name}.{key}"] = style.dimension
            if mesh:
                setattr(layer, key, _distributed(getattr(layer, key), style.dimension, mesh))
    return dimensions


def _distributed(weight: nn.Parameter, dimension: int, mesh: DeviceMesh) -> nn.Parameter:
    from torch.distributed.tensor import Shard, distribute_tensor

    # Every rank has built the same weights, so each cuts its part from its own copy.
    part = distribute_tensor(weight.detach(), mesh, [Shard(dimension)], src_data_rank=None)
    return nn.Parameter(part, weight.requires_grad)
