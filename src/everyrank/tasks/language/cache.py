"""Runs a transformers model with a cache of keys and values, under any supported version."""

from typing import Any

from everyrank.tasks.language.models import takes, unwrapped
from everyrank.utils.errors import TrainingError


def argument_name(model: Any) -> str:
    """transformers has renamed the argument."""
    return "cache" if takes(model, "cache") else "past_key_values"


def run_with_cache(model: Any, keys_and_values: Any, **inputs: Any) -> Any:
    before = keys_and_values.get_seq_length()
    output = model(use_cache=True, **inputs, **{argument_name(model): keys_and_values})
    if keys_and_values.get_seq_length() == before:
        raise TrainingError(
            f"{type(unwrapped(model)).__name__} did not use the cache that it was given, so it "
            "would sample without context. Choose a model with attention, or upgrade everyrank."
        )
    return output
