"""`cross_check`: another rank computes a micro-batch again, and has to get the same bits."""

import socket
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from everyrank.core.prefetch import MicroBatch
from everyrank.strategies.base import Strategy
from everyrank.train.batches import BatchSampler
from everyrank.train.history import History
from everyrank.utils.checks import check_result
from everyrank.utils.errors import TrainingError
from everyrank.utils.storage import Record


class WrongArithmetic(TrainingError):
    """Steps since the last cross-check cannot be trusted."""


class _Answer(NamedTuple):
    rank: int
    micro_batch: int
    checksum: int


class CrossCheck:
    """All ranks check at once, each the micro-batch of the rank some places on, in rotation."""

    def __init__(self, strategy: Strategy, history: History, sampler: BatchSampler) -> None:
        self._ranks, self._history, self._sampler = strategy.ranks, history, sampler
        settings = strategy.settings
        can_check = settings.strategy_spec.is_exact and settings.check_repeatable
        self._every = settings.cross_check_every if can_check and self._ranks.dp_size > 1 else 0
        if not self._every:
            history.checked_step = None
        elif history.checked_step is None:
            history.checked_step = history.step

    def _may_be_last(self, step: int) -> bool:
        sampler, stopping = self._sampler, self._sampler.task.settings.early_stopping
        may_stop = stopping and self._history.evaluations_without_gain + 1 >= stopping.patience
        return step == sampler.steps or bool(may_stop and sampler.evaluates_after(step))

    def is_due(self, step: int) -> bool:
        return bool(self._every) and (step % self._every == 0 or self._may_be_last(step))

    def _gather(self, own: list[tuple[int, int]]) -> list[_Answer]:
        return [
            _Answer(rank, *answer)
            for rank, answers in enumerate(self._ranks.all_gather_object(own))
            for answer in answers
        ]

    def run(self, step: int, first: MicroBatch | None, compute: Callable[[int], int]) -> None:
        """`first` is this rank's first micro-batch, and `compute` returns any one's checksum."""
        ranks, history = self._ranks, self._history
        trained = self._gather([(first.index, first.checksum)] if first and first.rows else [])
        of_others = [a.micro_batch for a in trained if a.rank // ranks.tp_size != ranks.dp_rank]
        choices = list(dict.fromkeys(of_others)) or [trained[0].micro_batch]
        index = choices[(ranks.dp_rank + history.cross_checks) % len(choices)]
        answers = trained + self._gather([(index, compute(index))])
        found: dict[tuple[int, int], int] = {}
        for rank, index, checksum in answers:  # Tensor-parallel ranks compute different parts.
            if found.setdefault((index, rank % ranks.tp_size), checksum) != checksum:
                answers += self._gather([(index, compute(index))])
                same_work = [a for a in answers if a.rank % ranks.tp_size == rank % ranks.tp_size]
                raise self._error(step, [a for a in same_work if a.micro_batch == index])
        history.cross_checks, history.checked_step = history.cross_checks + 1, step

    def _error(self, step: int, answers: list[_Answer]) -> WrongArithmetic:
        """All ranks have now computed the micro-batch, and some of them twice."""
        results = {a.rank: {b.checksum for b in answers if b.rank == a.rank} for a in answers}
        votes = Counter(min(own) for own in results.values() if len(own) == 1)
        majority = [{checksum} for checksum, n in votes.items() if 2 * n > votes.total()]
        wrong = [rank for rank, own in sorted(results.items()) if own not in majority]
        device = self._ranks.device
        name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        places = self._ranks.all_gather_object(f"on {socket.gethostname()}, {device}{name}")
        named = [f"rank {rank} {places[rank]}" for rank in wrong]
        found = f"{' and '.join(named)} computed other bits than the other ranks"
        if not majority:
            found = f"{' and '.join(named)} computed different bits, and no third rank can decide"
        return WrongArithmetic(
            f"step {step} failed the check cross_check: {found}. Take that hardware out of the "
            "job, or look for code in the task that depends on the rank."
        )

    def check_results(self) -> list[Record]:
        count = self._history.cross_checks
        detail = f"in {count:,} of the steps, other ranks computed micro-batches to the same bits"
        return [check_result("cross_check", 0, 0, detail)] if count else []
