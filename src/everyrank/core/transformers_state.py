"""Removes the state that parts of transformers keep between batches, which differs among ranks."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from everyrank.core.seeding import seed_everything


def is_from_transformers(thing: object) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(thing).__mro__)


def dynamic_ropes(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [m for m in modules if "dynamic" in str(vars(m).get("rope_type", ""))]


def reset_ropes(ropes: Iterable[Any]) -> None:
    """Dynamic RoPE scales by the longest sequence that it has seen. Make that the next batch's."""
    for rope in ropes:
        for name in [name for name in vars(rope) if name.endswith("max_seq_len_cached")]:
            prefix = name.removesuffix("max_seq_len_cached")
            if (original := getattr(rope, f"{prefix}original_inv_freq", None)) is not None:
                rope.register_buffer(f"{prefix}inv_freq", original, persistent=False)
            setattr(rope, name, rope.original_max_seq_len)


def on_global_generator(collate: Any) -> Callable[[list[Any]], Any]:
    """Have a collator with a `seed` draw from the global generator, which that seed then varies."""
    if not is_from_transformers(collate):
        return collate
    twin = copy.copy(collate)
    if hasattr(twin, "data_collator"):  # The Trainer's wrapper, which removes unused columns.
        twin.data_collator = on_global_generator(twin.data_collator)
        return twin
    if (seed := getattr(twin, "seed", None)) is None:
        return collate
    twin.seed = twin.generator = None

    def seeded(samples: list[Any]) -> Any:
        seed_everything(seed, int(torch.randint(2**62, ())))
        return twin(samples)

    return seeded
