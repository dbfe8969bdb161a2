"""Scores held-out samples, each once, with the same result on any number of ranks."""

from typing import Any

import torch

from everyrank.exact.plan import cut
from everyrank.exact.seeding import seed_everything
from everyrank.parallel.strategy import Strategy
from everyrank.progress import Progress
from everyrank.shards.reader import ShardDataset
from everyrank.tasks.base import Row
from everyrank.tasks.objective import Objective
from everyrank.training import batches
from everyrank.training.means import as_sums, means_of


def evaluate(strategy: Strategy, split: ShardDataset) -> dict[str, Any]:
    with torch.no_grad(), strategy.inferring() as objective:
        return _evaluate(strategy, objective, split)


def _evaluate(strategy: Strategy, objective: Objective, split: ShardDataset) -> dict[str, Any]:
    ranks, settings, task = strategy.ranks, strategy.settings, strategy.objective.task
    samples = batches.chosen_samples(split, settings.max_test_samples)
    rows = batches.lay_out(task, split, samples, training=False)
    slots = cut(range(len(rows)), settings.test_batch or settings.micro_batch)
    rounds = range(ranks.data_rank, len(slots) + ranks.data_rank, ranks.data_size)
    progress = Progress("evaluate", len(rounds), "batch", shown=ranks.leads, only_if_slow=True)
    mine = {}
    lends_weights = strategy.shards_weights and not task.generates
    for slot in rounds:
        ranks.watchdog.beat()
        # With sharded weights, a rank without a batch still has to lend its part.
        if slot >= len(slots) and not lends_weights:
            break
        read = batches.read_rows(split, rows, slots[slot % len(slots)])
        part = _score(objective, read, slot, ranks.device)
        if slot < len(slots):
            mine[slot] = part
        progress.advance()

    parts = ranks.gather_slots(mine)
    return ranks.on_leader(lambda: task.summarise(_combined(parts, len(samples))))


@torch.no_grad()
def evaluate_alone(
    objective: Objective, split: ShardDataset, device: torch.device, most: int | None = None
) -> dict[str, Any]:
    """The same in one process without ranks, for a model that is in evaluation mode."""
    task, samples = objective.task, batches.chosen_samples(split, most)
    rows = batches.lay_out(task, split, samples, training=False)
    slots = cut(range(len(rows)), task.settings.test_batch or task.settings.micro_batch)
    progress, parts = Progress("evaluate", len(slots), "batch", only_if_slow=True), []
    for slot, numbers in enumerate(slots):
        parts.append(_score(objective, batches.read_rows(split, rows, numbers), slot, device))
        progress.advance()
    return task.summarise(_combined(parts, len(samples)))


def _score(objective: Objective, rows: list[Row], slot: int, device: torch.device) -> Any:
    seed_everything(objective.task.settings.seed, "evaluate", slot)
    batch = objective.task.prepare(rows, training=False)
    results = objective(batches.to_device(batch, device), evaluating=True)
    lists = {name: value for name, value in results.items() if isinstance(value, list)}
    numbers_only = {name: value for name, value in results.items() if name not in lists}
    count = objective.count(batch, len(rows))
    return count, as_sums(numbers_only, count), lists


def _combined(parts: list[Any], samples: int) -> dict[str, Any]:
    counts, sums, listed = zip(*parts, strict=True)
    combined: dict[str, Any] = means_of(sums)
    for lists in listed:
        for name, entries in lists.items():
            combined.setdefault(name, []).extend(entries)
    return combined | {"samples": samples, "count": sum(counts)}
