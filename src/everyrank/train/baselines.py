"""The held-out scores of the trivial predictor: the commonest class, the mean, a unigram model."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from everyrank.core.order import first_of_permutation
from everyrank.core.rows import Positions
from everyrank.core.sampler import cut
from everyrank.core.seeding import seed_everything
from everyrank.data.mixtures import Split, parts_of
from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Task
from everyrank.tasks.specialized import PackedTask, collate_rows
from everyrank.train import batches, epochs, scorers
from everyrank.train.held_out import HeldOut
from everyrank.utils.findings.training import BELOW_BASELINE, NEAR_BASELINE
from everyrank.utils.metrics import baseline_name, direction
from everyrank.utils.storage import Record

_MOST_SAMPLES, _MOST_TOKENS, _LABELS_COMPARED = 20_000, 2_000_000, 200
_RAISED_BY_GUESSING = ("f1", "precision", "recall", "jaccard")
Chosen = list[tuple[ShardDataset, Positions]]
"""Some samples of each dataset."""


def _some_of(train: Split, most: int | None) -> Chosen:
    chosen = ((part, epochs.chosen_samples(part, most)) for part in parts_of(train).values())
    return [
        (part, own[first_of_permutation(len(own), _MOST_SAMPLES, "baseline")])
        for part, own in chosen
    ]


def _samples(chosen: Chosen) -> Iterator[Sample]:
    return (part[place] for part, own in chosen for place in np.sort(own).tolist())


def _labels(samples: Iterator[Sample]) -> np.ndarray | None:
    """None unless each sample's `label` is one number."""
    labels = []
    for sample in samples:
        label = np.asarray(sample.get("label"))
        if label.size != 1 or label.dtype.kind not in "biuf":
            return None
        labels.append(label.item())
    return np.array(labels)


def _constant(held_out: HeldOut, labels: np.ndarray) -> HeldOut:
    count, classes = len(held_out.labels), len(held_out.classes)
    if not classes:
        return replace(held_out, outputs=np.full(count, labels.mean()))
    # A class that training lacks would make the loss infinite.
    counts = np.bincount(labels.astype(int), minlength=classes)[:classes].clip(min=0.5)
    return replace(held_out, outputs=np.broadcast_to(np.log(counts), (count, classes)))


def _shuffled(held_out: HeldOut) -> HeldOut:
    """Deal the predictions out at random, often enough for a steady score."""
    count, random = len(held_out.labels), np.random.RandomState(0)
    rounds = -(-_MOST_SAMPLES // count)
    places = np.concatenate([random.permutation(count) for _ in range(rounds)])
    labels = np.tile(held_out.labels, rounds)
    return replace(held_out, labels=labels, outputs=held_out.outputs[places])


def _of_predictions(
    task: Task, train: Chosen, scored: Chosen, found: HeldOut, results: Record
) -> Record:
    stored = _labels(islice(_samples(scored), _LABELS_COMPARED))
    given = found.labels[:_LABELS_COMPARED]
    is_label = stored is not None and len(stored) == len(given) and np.allclose(stored, given)
    # If the task derives its targets, their held-out mean has to stand in.
    labels = _labels(_samples(train)) if is_label else None
    constant = _constant(found, found.labels if labels is None else labels)
    own = scorers.built_in_scores(found, results, task.info)
    trivial, asked_for = scorers.values_of(own, constant), task.settings.metrics
    trivial |= scorers.scores(asked_for, constant) if asked_for else {}
    if guessable := tuple(name for name in asked_for if name.startswith(_RAISED_BY_GUESSING)):
        guessed = scorers.scores(guessable, _shuffled(found))
        for name in guessable:
            trivial[name] = max(filter(None, (trivial[name], guessed[name])), default=trivial[name])
    return trivial


def _commonest(train: Chosen, scored: Chosen, field: str) -> Record:
    def counts(chosen: Chosen) -> Counter[str]:
        return Counter(str(sample[field]) for sample in _samples(chosen) if field in sample)

    held_out = counts(scored)
    ((commonest, _),) = (counts(train) or held_out).most_common(1)
    return {"accuracy": held_out[commonest] / held_out.total()}


def _token_counts(task: PackedTask, chosen: Chosen, most: float) -> Counter[int]:
    counts = Counter[int]()
    for part, samples in chosen:
        rows, tokens = epochs.build_rows(task, part, samples, training=False), 0
        for numbers in cut(range(len(rows)), task.settings.micro_batch):
            batch = collate_rows(task, batches.read_rows(part, rows, numbers), training=False)
            if (targets := task.targets(batch)) is None or tokens > most:
                break
            values, found = torch.unique(targets, return_counts=True)
            counts.update(dict(zip(values.tolist(), found.tolist(), strict=True)))
            tokens += targets.numel()
    return counts


def _unigram(task: PackedTask, train: Chosen, scored: Chosen) -> Record:
    """Add-one smoothing, over the tokens that occur in training or are scored."""
    seed_everything(task.settings.seed, "baseline")
    if not (held_out := _token_counts(task, scored, math.inf)):
        return {}
    counts = _token_counts(task, train, _MOST_TOKENS)
    total = counts.total() + len(counts | held_out)
    nats = math.fsum(n * math.log(total / (counts[token] + 1)) for token, n in held_out.items())
    return {"loss": nats / held_out.total(), "perplexity": math.exp(nats / held_out.total())}


def scores(
    task: Task, train: Split, scored: Chosen, predictions: HeldOut | None, results: Record
) -> Record:
    """Return `baseline_<name>` for those of an evaluation's results that have one."""
    some, found = _some_of(train, task.settings.max_samples), Record()
    first = next(_samples(scored))
    if predictions:
        found = _of_predictions(task, some, scored, predictions, results)
    elif "accuracy" in results and {"chosen", "rejected"} <= first.keys():
        found = {"accuracy": 0.5, "likelihood_accuracy": 0.5, "loss": math.log(2)}
    elif "accuracy" in results and any("answer" in part[0] for part, _ in scored):
        found = _commonest(some, scored, "answer")
    elif "accuracy" in results and task.info.get("classes") and _labels(iter([first])) is not None:
        found = _commonest(some, scored, "label")
    if isinstance(task, PackedTask):
        found |= _unigram(task, some, scored)
    known = {k: v for k, v in found.items() if k in results and isinstance(v, float)}
    return {f"baseline_{name}": value for name, value in known.items()}


def review(metrics: Record, prefix: str, asked_for: tuple[str, ...]) -> None:
    """Judge by the score that a reader looks at first. `prefix` is as in `test_`."""
    names = (prefix + name for name in (*asked_for, "accuracy", "rmse", "loss"))
    name = next((n for n in names if n in metrics and baseline_name(n) in metrics), None)
    if name is None:
        return
    score, trivial, way = metrics[name], metrics[baseline_name(name)], direction(name)
    found = f"{name} is {score:.4g}, and the trivial predictor's is {trivial:.4g}"
    if not way * score > way * trivial:
        BELOW_BASELINE.report(f"{found}. Train for longer, or check the data and optimizer.lr.")
    elif metrics.get(f"{name}_ci_low", math.inf) <= trivial <= metrics.get(f"{name}_ci_high", 0):
        NEAR_BASELINE.report(f"{found}, which is within the score's 95% interval.")
