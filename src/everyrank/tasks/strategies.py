"""What each strategy can do. It stands apart from their code, as planning must not import torch."""

from typing import NamedTuple


class StrategySpec(NamedTuple):
    implementation: str
    """Its `Strategy` class."""
    is_exact: bool = False
    """Whether it gives the same bits on any number of ranks."""
    shards_weights: bool = False
    sharded_implementation: str | None = None
    """The class to use with `shard_weights: true`, if it has one."""
    can_tensor_parallel: bool = True
    can_offload: bool = False
    can_gather_weights: bool = True
    """Whether its optimizer gets weights, or DTensors of them, and not flat parts."""
    can_ema: bool = True
    can_compile: bool = True
    can_be_portable: bool = True
    package: str | None = None
    """What it needs beyond torch. everyrank has an extra of the same name."""


_DEEPSPEED = StrategySpec(
    "",
    can_tensor_parallel=False,
    can_offload=True,
    can_gather_weights=False,
    can_compile=False,
    can_be_portable=False,
    package="deepspeed",
)
STRATEGIES = {
    "exact": StrategySpec(
        "everyrank.strategies.exact:Exact",
        is_exact=True,
        sharded_implementation="everyrank.strategies.sharded.strategy:ExactSharded",
    ),
    "ddp": StrategySpec("everyrank.strategies.ddp:Ddp"),
    "fsdp": StrategySpec("everyrank.strategies.fsdp:Fsdp", shards_weights=True),
    "zero2": _DEEPSPEED._replace(implementation="everyrank.strategies.zero:Zero2"),
    "zero3": _DEEPSPEED._replace(
        implementation="everyrank.strategies.zero:Zero3", shards_weights=True, can_ema=False
    ),
}


def strategies_with(capability: str) -> str:
    """Name the strategies that have a capability, for a message."""
    *others, last = (name for name, spec in STRATEGIES.items() if getattr(spec, capability))
    return f"{', '.join(others)} or {last}" if others else last
