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
    """A model takes an argument that it does not know without a word, so this has to be asked."""
    return argument in _argument_names(type(unwrapped(model)).forward)


def last_logits_only(model: Any, kept: int) -> dict[str, int]:
    """Return the argument that spares a model the other logits, if it has one."""
    return {"logits_to_keep": kept} if takes(model, "logits_to_keep") else {}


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
