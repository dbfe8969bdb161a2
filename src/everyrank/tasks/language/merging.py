"""A copy of a model to sample from, which takes far fewer operations for each token."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everyrank.tasks.language.models import unwrapped

# These compute torch's `rms_norm` in eight steps. Others of the name, such as Gemma's, differ.
_PLAIN_RMS_NORMS = {
    f"{family}RMSNorm"
    for family in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3")
}


class _RmsNorm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self._weight, self._epsilon = weight, epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)


class _Adapted(nn.Module):
    """Added to a weight in bf16, most of a small update would be rounded away."""

    def __init__(self, base: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base, self.weight, self._down, self._up = base, base.weight, down, up

    def forward(self, inputs: Tensor) -> Tensor:
        update = functional.linear(functional.linear(inputs, self._down), self._up)
        return self.base(inputs) + update


@torch.no_grad()
def merged_copy(model: Any, dtype: torch.dtype) -> Any:
    """Return the model with its weights cast, and in fp32 its adapter added. It shares all else."""
    cast = {id(weight): weight.detach() for weight in model.parameters()}

    def cast_once(weight: Tensor) -> Tensor:
        cast[id(weight)] = cast[id(weight)].to(dtype)  # A tied weight comes twice.
        return cast[id(weight)]

    def copy_of(module: Any, updates: dict[str, Tensor]) -> nn.Module:
        if hasattr(module, "get_delta_weight"):
            # Experts are stacked in several parameters of one module, each with a nested adapter.
            (adapter,), name = module.active_adapters, getattr(module, "parameter_name", "weight")
            is_linear = adapter in module.lora_A and not hasattr(module, "parameter_name")
            if is_linear and dtype != torch.float32:
                up = module.lora_B[adapter].weight * module.scaling[adapter]
                down = cast_once(module.lora_A[adapter].weight)
                return _Adapted(copy_of(module.base_layer, {}), down, up.to(dtype))
            return copy_of(module.base_layer, updates | {name: module.get_delta_weight(adapter)})
        if type(module).__name__ in _PLAIN_RMS_NORMS:
            return _RmsNorm(cast_once(module.weight), module.variance_epsilon)
        twin = copy.copy(module)
        twin._modules = {
            name: None if child is None else copy_of(child, {})
            for name, child in module._modules.items()
        }
        twin._parameters = dict(module._parameters)
        for name, weight in module.named_parameters(recurse=False):
            twin._parameters[name] = (
                (weight + updates[name]).to(dtype) if name in updates else cast_once(weight)
            )
        return twin

    return copy_of(unwrapped(model), {})
