"""Scores held-out samples, each once, with the same result on any number of ranks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyrank.core.metrics import Mean, MetricSums, averages
from everyrank.core.order import first_of_permutation
from everyrank.core.ranks import Ranks
from everyrank.core.rows import Positions
from everyrank.core.sampler import cut
from everyrank.core.seeding import seed_everything
from everyrank.data.mixtures import MixedSplit, Split, parts_of
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Row, Task
from everyrank.tasks.predictions import Predictions
from everyrank.tasks.specialized import collate_rows, generates
from everyrank.tasks.train_module import TrainModule
from everyrank.train import baselines, batches, epochs, scorers
from everyrank.train.checks.sums import is_number
from everyrank.train.held_out import BatchPredictions, HeldOut, checked, places_of
from everyrank.train.history import numbers_of
from everyrank.train.leaks import Seen
from everyrank.utils.errors import StudyError
from everyrank.utils.progress import Progress
from everyrank.utils.storage import Record

HAS_PREDICTIONS = "has_predictions"
"""A key of the results of a task that returns `Predictions`. Its value is the text `yes`."""


@dataclass
class _Batch:
    """What rank 0 needs of one batch, beside its sums of numbers."""

    count: int
    lists: dict[str, list[Any]] = field(default_factory=dict)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    has_predictions: bool = False
    predictions: BatchPredictions | None = None


class _Scored(NamedTuple):
    sums: dict[str, Mean]
    samples: int
    batches: list[_Batch]


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    )


def _add(task: Task, totals: dict[str, np.ndarray], name: str, value: np.ndarray) -> None:
    if name in totals and totals[name].shape != value.shape:
        raise StudyError(
            f"{task.settings.task}: evaluate returned '{name}' in the shapes "
            f"{list(totals[name].shape)} and {list(value.shape)}. Tensors are summed over batches; "
            "sum it over the batch's samples, or return a list."
        )
    totals[name] = totals[name] + value if name in totals else value


class _Collector:
    """Sorts what `Task.evaluate` returns on this rank by how it is combined."""

    def __init__(self, task: Task, sums: MetricSums, keeps_predictions: bool) -> None:
        self._task, self._sums, self._keeps_predictions = task, sums, keeps_predictions
        self.batches: dict[int, _Batch] = {}

    def add(self, index: int, results: Any, rows: list[Row], count: int) -> None:
        task, numbers = self._task, {}
        if not isinstance(results, Mapping):
            raise StudyError(f"{task.settings.task}: evaluate has to return a dict of metrics.")
        self.batches[index] = batch = _Batch(count)
        for name, value in results.items():
            if all(map(is_number, value)) if isinstance(value, Mean) else is_number(value):
                numbers[name] = value
            elif isinstance(value, list):
                batch.lists[name] = value
            elif isinstance(value, Predictions):
                batch.has_predictions = True
                batch.predictions = checked(task, value, rows) if self._keeps_predictions else None
            elif _is_numeric_array(value):
                self._add_tensor(batch, name, torch.as_tensor(value).detach().cpu())
            else:
                kind = (
                    "Mean of several numbers" if isinstance(value, Mean) else type(value).__name__
                )
                raise StudyError(
                    f"{task.settings.task}: evaluate returned a {kind} for the metric '{name}'. "
                    "Return a sum, a Mean, a tensor to be summed, a list or Predictions."
                )
        if task.settings.metrics and not batch.has_predictions:
            raise StudyError(
                f"{task.settings.task}: metrics needs each sample's prediction. Have evaluate also "
                "return everyrank.Predictions(labels, logits=...), or (labels, values=...)."
            )
        self._sums.add(index, numbers, count)

    def _add_tensor(self, batch: _Batch, name: str, value: Tensor) -> None:
        # Integers add up alike in any order, so a rank keeps one sum. Floats wait for rank 0.
        if value.is_floating_point():
            batch.tensors[name] = value.double().numpy().copy()
        else:
            first = next(iter(self.batches.values()))
            _add(self._task, first.tensors, name, value.long().numpy().copy())


def _summarised(task: Task, combined: Record) -> Record:
    """Return what `summarise` makes, with plain numbers and lists for tensors and arrays."""
    summed = {name for name, value in combined.items() if isinstance(value, Tensor)}
    results = task.summarise(combined)
    if not isinstance(results, Mapping):
        raise StudyError(f"{task.settings.task}: summarise has to return a dict of metrics.")
    plain = {}
    for name, value in results.items():
        if name in summed and isinstance(value, Tensor) and value.ndim:
            raise StudyError(
                f"{task.settings.task}: the metric '{name}' is a tensor of shape "
                f"{list(value.shape)}. Sum it to one number in evaluate; or in summarise, pop it "
                "and derive numbers from it, or keep its tolist()."
            )
        plain[name] = value.tolist() if hasattr(value, "tolist") else value
        try:
            json.dumps(plain[name])
        except (TypeError, ValueError) as error:
            raise StudyError(
                f"{task.settings.task}: the metric '{name}' cannot be stored ({error}). Have "
                "summarise return numbers, and lists and dicts that JSON holds."
            ) from error
    return plain


def _combine(task: Task, scored: list[_Scored]) -> tuple[Record, HeldOut | None]:
    sums: dict[str, Mean] = {}
    for name, mean in (entry for own in scored for entry in own.sums.items()):
        so_far = sums.get(name)
        sums[name] = Mean(so_far.total + mean.total, so_far.terms + mean.terms) if so_far else mean
    combined: Record = averages(sums) | {"samples": sum(own.samples for own in scored)}
    parts, totals = [batch for own in scored for batch in own.batches], dict[str, np.ndarray]()
    for part in parts:
        for name, entries in part.lists.items():
            combined.setdefault(name, []).extend(entries)
        for name, value in part.tensors.items():
            _add(task, totals, name, value)
    combined |= {name: torch.from_numpy(total) for name, total in totals.items()}
    results = _summarised(task, combined | {"count": sum(part.count for part in parts)})
    if not all(part.has_predictions for part in parts):
        return results, None
    kept = [part.predictions for part in parts if part.predictions]
    held_out = HeldOut.joined(kept, task.info) if kept else None
    if held_out and task.settings.metrics:
        results |= scorers.scores(task.settings.metrics, held_out)
    return results | {HAS_PREDICTIONS: "yes"}, held_out


def _score(
    train_module: TrainModule, split: ShardDataset, samples: Positions, ranks: Ranks, predicts: bool
) -> _Scored:
    task, settings = train_module.task, train_module.task.settings
    task.run_state.split = split.folder.name
    rows = epochs.build_rows(task, split, samples, training=False)
    all_batches = cut(range(len(rows)), settings.test_batch or settings.micro_batch)
    sums = MetricSums(len(all_batches), ranks.world_group, ranks.waiting, ranks.tp_rank == 0)
    collector = _Collector(task, sums, predicts)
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
            collector.add(index, results, read, train_module.count(batch, len(read)))
        progress.advance()
    return _Scored(sums.finish(), len(samples), ranks.gather_in_order(collector.batches))


def samples_to_score(split: ShardDataset, most: int | None, seen: np.ndarray | None) -> Positions:
    if seen is None:
        return epochs.chosen_samples(split, most)
    unseen = np.flatnonzero(~seen)
    return unseen[np.sort(first_of_permutation(len(unseen), most or len(unseen), "unseen"))]


@torch.no_grad()
def evaluate(
    train_module: TrainModule,
    split: Split,
    ranks: Ranks,
    max_samples: int | None = None,
    with_intervals: bool = False,
    predictions_file: Path | None = None,
    seen: Seen | None = None,
    train: Split | None = None,
) -> dict[str, Any]:
    """Take a model in evaluation mode. Every rank has to call this, and gets the same scores.

    A mixture's are those of all its samples together, and those of each dataset under its name.
    Samples that are `seen` are left out. With `train`, the trivial predictor is scored too.
    """
    task, settings, parts = train_module.task, train_module.task.settings, parts_of(split)
    predicts = bool(settings.metrics or with_intervals or predictions_file or train)
    chosen = {n: samples_to_score(p, max_samples, (seen or {}).get(n)) for n, p in parts.items()}
    scored = {n: _score(train_module, p, chosen[n], ranks, predicts) for n, p in parts.items()}

    def finish() -> Record:
        results, held_out = _combine(task, list(scored.values()))
        for name, own in scored.items() if isinstance(split, MixedSplit) else ():
            results |= {f"{name}_{k}": v for k, v in numbers_of(_combine(task, [own])[0]).items()}
        if held_out and predictions_file:
            keys = {
                name: [key for b in own.batches if b.predictions for key in b.predictions.keys]
                for name, own in scored.items()
            }
            held_out.write(predictions_file, places_of(parts, keys))
        if held_out and with_intervals:
            results |= scorers.intervals(settings.metrics, held_out, results)
        if train:
            samples = [(parts[name], own) for name, own in chosen.items()]
            results |= baselines.scores(task, train, samples, held_out, results)
        return results

    return ranks.on_rank_zero(finish)
