"""Asks a transformers model what it can do, with or without an adapter around it."""

import inspect
from functools import cache
from typing import Any


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@cache
def _argument_names(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def takes(model: Any, argument: str) -> bool:
    """A model silently ignores an argument that it does not know, so this has to be asked."""
    return argument in _argument_names(type(unwrapped(model)).forward)


def last_logits_only(model: Any, kept: int) -> dict[str, int]:
    """Return the argument that spares a model the other logits, if it has one."""
    return {"logits_to_keep": kept} if takes(model, "logits_to_keep") else {}


def without_router_logits(model: Any) -> dict[str, bool]:
    """Return the argument that spares a mixture of experts its load-balancing loss."""
    is_on = getattr(model.config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if is_on else {}


def router_loss_weight(config: Any) -> float:
    """Return the weight that transformers gives the load-balancing loss, or 0 if it is off."""
    if not getattr(config, "output_router_logits", False):
        return 0.0
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0.0)


def has_only_attention(model: Any) -> bool:
    """Whether tokens meet nowhere but in transformers' common attention, with its masks."""
    inner = unwrapped(model)
    kinds = set(getattr(inner.config.get_text_config(), "layer_types", None) or ())
    is_common = inner.is_backend_compatible() and not getattr(inner, "_is_stateful", False)
    return is_common and kinds <= {"full_attention", "sliding_attention"}


def takes_our_mask(model: Any, length: int) -> bool:
    """A mask of four dimensions replaces the model's own, and so would undo a sliding window."""
    window = getattr(model.config.get_text_config(), "sliding_window", None) or length
    uses_sdpa = model.config._attn_implementation in ("sdpa", "varlen")
    return uses_sdpa and window >= length and has_only_attention(model)


def checkpoint_activations(model: Any) -> None:
    renamed = getattr(model, "activation_checkpointing_enable", None)
    (renamed or model.gradient_checkpointing_enable)()
