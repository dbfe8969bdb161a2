"""Refuses an experiment whose keys do not go together."""

import math

from everyrank.tasks.keys import ExperimentKeys
from everyrank.tasks.strategies import strategies_with
from everyrank.utils.addresses import has_credentials

_USUAL_SLICES = (8, 12, 6, 4, 3, 2)


def refuse_conflicts(keys: ExperimentKeys) -> None:
    if (keys.epochs is None) == (keys.steps is None):
        raise ValueError("give either epochs or steps")
    _refuse_what_the_strategy_lacks(keys)
    if keys.steps and max(keys.shares_from_step, default=0) > keys.steps:
        raise ValueError(f"shares_from_step names a step after the last, {keys.steps:,}")
    if (keys.shard_weights or keys.tensor_slices) and keys.threads > 1 and keys.device == "cpu":
        raise ValueError(
            "threads would round a shard differently from a whole tensor; add ranks instead"
        )
    if keys.compile and (keys.portable or keys.tensor_slices or keys.tensor_parallel > 1):
        raise ValueError("compile does not go with portable or tensor parallelism; remove one")
    if keys.workers and keys.threads > 1:
        raise ValueError("a worker has one thread, and could round differently; remove threads")
    if not keys.best_direction:
        raise ValueError(f"is a higher {keys.best_by} better? Add best_is: highest or lowest")
    if (keys.early_stopping or keys.schedule.name == "plateau") and keys.evaluate_every == 0:
        key = "early_stopping" if keys.early_stopping else "the schedule plateau"
        raise ValueError(f"{key} counts evaluations; remove evaluate_every: 0")
    if has_credentials(keys.checkpoint_store or ""):
        raise ValueError("checkpoint_store is recorded; give its credentials in the environment")
    if keys.world_size == "auto" and keys.nodes > 1:
        raise ValueError("on several nodes, world_size has to be a number")
    for key, parts in (("tensor_parallel", keys.tensor_parallel), ("nodes", keys.nodes)):
        if keys.world_size != "auto" and keys.world_size % parts:
            raise ValueError(f"make world_size ({keys.world_size}) a multiple of {key} ({parts})")


def _refuse_what_the_strategy_lacks(keys: ExperimentKeys) -> None:
    for key, is_set, capability in (
        ("shard_weights", keys.shard_weights, "sharded_implementation"),
        ("tensor_parallel", keys.tensor_parallel > 1, "can_tensor_parallel"),
        ("tensor_slices", keys.tensor_slices, "is_exact"),
        ("elastic", keys.elastic, "is_exact"),
        ("optimizer muon", keys.optimizer.name == "muon", "can_gather_weights"),
        ("offload", keys.offload, "can_offload"),
        ("ema", keys.ema, "can_ema"),
        ("compile", keys.compile, "can_compile"),
    ):
        if is_set and not getattr(keys.strategy_spec, capability):
            able = strategies_with(capability)
            raise ValueError(f"{key} goes with strategy {able}, not {keys.strategy}")


def slice_count(keys: ExperimentKeys, sizes: dict[str, int]) -> int | None:
    """`auto` follows from the model's sizes alone, so that the ranks have no part in the bits."""
    if keys.tensor_slices != "auto":
        return keys.tensor_slices
    common = math.gcd(*sizes.values())
    return next((count for count in _USUAL_SLICES if common % count == 0), common)


def refuse_uneven_split(keys: ExperimentKeys, sizes: dict[str, int] | None) -> None:
    """Check tensor parallelism against the sizes that the task says it divides."""
    ranks = keys.tensor_parallel
    key = "tensor_slices" if isinstance(keys.tensor_slices, int) else "tensor_parallel"
    if sizes is None:
        raise ValueError(f"{keys.task} has no tensor-parallel plan; remove {key}")
    for name, size in sizes.items():
        if size % getattr(keys, key):
            raise ValueError(
                f"make model.{name} ({size}) a multiple of {key} ({getattr(keys, key)})"
            )
    is_known = sizes or key == "tensor_slices"
    if is_known and (count := slice_count(keys, sizes) or ranks) % ranks:
        raise ValueError(f"make tensor_slices ({count}) a multiple of tensor_parallel ({ranks})")
