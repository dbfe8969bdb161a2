"""Runs a transformers model with a cache of keys and values, under any supported version."""

from typing import Any

from everyrank.tasks.language.models import takes, unwrapped, without_router_logits
from everyrank.utils.errors import TrainingError


def argument_name(model: Any) -> str:
    """transformers has renamed the argument."""
    return next((n for n in ("cache", "cache_params") if takes(model, n)), "past_key_values")


def has_recurrent_state(keys_and_values: Any) -> bool:
    """Whether a cache has convolutional or state-space layers, which it overwrites in place."""
    return any(hasattr(layer, "conv_states") for layer in keys_and_values.layers)


def _cached_tokens(keys_and_values: Any) -> int:
    """Attention layers come first, since a recurrent one keeps its count on the device."""
    layers = keys_and_values.layers
    with_keys = next((layer for layer in layers if hasattr(layer, "keys")), None)
    return int((keys_and_values if with_keys is None else with_keys).get_seq_length())


def run_with_cache(model: Any, keys_and_values: Any, **inputs: Any) -> Any:
    before = _cached_tokens(keys_and_values)
    inputs |= without_router_logits(model) | {argument_name(model): keys_and_values}
    output = model(use_cache=True, **inputs)
    if _cached_tokens(keys_and_values) == before:
        raise TrainingError(
            f"{type(unwrapped(model)).__name__} did not use the cache that it was given, so it "
            "would sample without context. Choose a model with attention, or upgrade everyrank."
        )
    return output
