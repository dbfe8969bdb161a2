"""Scores held-out samples, each once, with the same result on any number of ranks."""

from typing import Any

import torch

from everyrank.core.metrics import MetricSums, averages
from everyrank.core.ranks import Ranks
from everyrank.core.sampler import cut
from everyrank.core.seeding import seed_everything
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.specialized import collate_rows, generates
from everyrank.tasks.train_module import TrainModule
from everyrank.train import batches
from everyrank.utils.progress import Progress


@torch.no_grad()
def evaluate(
    train_module: TrainModule, split: ShardDataset, ranks: Ranks, max_samples: int | None = None
) -> dict[str, Any]:
    """Take a model in evaluation mode. Every rank has to call this, and gets the same scores."""
    task, settings = train_module.task, train_module.task.settings
    samples = batches.chosen_samples(split, max_samples)
    rows = batches.build_rows(task, split, samples, training=False)
    all_batches = cut(range(len(rows)), settings.test_batch or settings.micro_batch)
    sums = MetricSums(len(all_batches), ranks.world_group, ranks.waiting, ranks.tp_rank == 0)
    local: dict[int, tuple[int, dict[str, list[Any]]]] = {}
    rounds = range(ranks.dp_rank, len(all_batches) + ranks.dp_rank, ranks.dp_size)
    progress = Progress(
        "evaluate", len(rounds), "batch", shown=ranks.is_rank_zero, only_if_slow=True
    )
    for index in rounds:
        ranks.watchdog.heartbeat()
        is_padding = index >= len(all_batches)
        # With sharded weights, a rank without a batch still has to join the all-gathers.
        if is_padding and (generates(task) or not settings.has_sharded_weights):
            break
        read = batches.read_rows(split, rows, all_batches[index % len(all_batches)])
        seed_everything(settings.seed, "evaluate", index)
        batch = collate_rows(task, read, training=False)
        results = train_module(batches.to_device(batch, ranks.device), evaluating=True)
        if not is_padding:
            lists = {name: value for name, value in results.items() if isinstance(value, list)}
            local[index] = train_module.count(batch, len(read)), lists
            sums.add(index, {k: v for k, v in results.items() if k not in lists}, local[index][0])
        progress.advance()

    combined: dict[str, Any] = averages(sums.finish())
    parts = ranks.gather_in_order(local)
    for _, lists in parts:
        for name, entries in lists.items():
            combined.setdefault(name, []).extend(entries)
    combined |= {"samples": len(samples), "count": sum(count for count, _ in parts)}
    return ranks.on_rank_zero(lambda: task.summarise(combined))
