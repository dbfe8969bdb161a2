"""Runs a transformers model with a cache of keys and values, under any supported version."""

import inspect
from functools import cache
from typing import Any

from everyrank.errors import TrainingError


@cache
def _argument_name(forward: Any) -> str:
    """The argument was renamed, and a model takes an unknown one without a word."""
    names = inspect.signature(forward).parameters
    return "cache" if "cache" in names else "past_key_values"


def run_with_cache(model: Any, keys_and_values: Any, **inputs: Any) -> Any:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    before = keys_and_values.get_seq_length()
    output = model(
        use_cache=True, **inputs, **{_argument_name(type(inner).forward): keys_and_values}
    )
    if keys_and_values.get_seq_length() == before:
        raise TrainingError(
            f"{type(inner).__name__} did not use the cache that it was given, so it would sample "
            "without context. Choose a model with attention, or upgrade everyrank."
        )
    return output
