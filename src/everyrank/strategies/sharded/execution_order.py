"""Checks that all forward passes run the FSDP units in one order.

FSDP joins whatever shards the ranks send. If they ran different blocks of one size, each would
silently get a mixture of those blocks' weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from everyrank.core.ranks import Ranks
from everyrank.utils.errors import TrainingError

_END, _NO_UNIT = -1, -2


def blockwise_sharding_error(cause: str) -> TrainingError:
    return TrainingError(
        f"shard_weights gathers this model block by block, and {cause}. Give the task "
        "needs_whole_weights = True, or remove shard_weights."
    )


class ExecutionOrderCheck:
    """The ranks compare their first forward pass unit by unit. Later ones are checked locally."""

    def __init__(self, units: list[nn.Module], ranks: Ranks) -> None:
        self._numbers, self._ranks = {unit: number for number, unit in enumerate(units)}, ranks
        self._agreed: list[int] = []
        self._place: int | None = None

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._place = 0
        yield
        self._go_to(_END)
        self._place = None

    def enter(self, unit: nn.Module) -> None:
        """Call this before the unit is gathered."""
        self._go_to(self._numbers[unit])

    def _go_to(self, number: int) -> None:
        if self._place is None:
            return
        if self._place == len(self._agreed):
            chosen = self._ranks.all_gather(torch.tensor([number]), self._ranks.dp_group)
            self._agreed.append(number if (chosen == number).all() else _NO_UNIT)
        if self._agreed[self._place] != number:
            raise blockwise_sharding_error(
                "its forward passes do not all run the same blocks in the same order"
            )
        self._place += 1
