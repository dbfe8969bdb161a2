"""Tells which of a model's buffers are saved, and which are only caches."""

import torch
from torch import Tensor, nn


def is_from_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that belong in a state dict, which leaves out caches."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def known_caches(model: nn.Module) -> set[str]:
    """Return the buffers that are known to hold no state. None of them is saved."""
    saved = saved_buffers(model)
    return {
        name
        for name, buffer in model.named_buffers()
        if name not in saved
        if buffer.layout != torch.strided
        or is_from_transformers(model.get_submodule(name.rpartition(".")[0]))
    }
