"""All predictions for a held-out split, checked, joined, and written as a table."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from everyrank.data.shards.codec import GROUP, KEY
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.origins import Origins
from everyrank.tasks.base import Row, Task
from everyrank.tasks.predictions import Predictions
from everyrank.utils.errors import StudyError
from everyrank.utils.spreadsheets import write_csv
from everyrank.utils.storage import Record

_MOST_PROBABILITIES_WRITTEN = 20_000_000


class BatchPredictions(NamedTuple):
    keys: list[int]
    groups: list[str | None]
    labels: np.ndarray
    outputs: np.ndarray
    """Logits by class, or one value for each sample."""


def checked(task: Task, given: Predictions, rows: list[Row]) -> BatchPredictions:
    def wrong(fault: str) -> StudyError:
        return StudyError(f"{task.settings.task}: evaluate returned Predictions {fault}.")

    if (given.logits is None) == (given.values is None):
        raise wrong("that need either logits= or values=")
    outputs = torch.as_tensor(given.values if given.logits is None else given.logits).detach().cpu()
    labels = torch.as_tensor(given.labels).detach().cpu()
    is_one_each = outputs.shape in ((len(rows),), (len(rows), 1))
    is_by_class = given.logits is not None and outputs.ndim == 2 and len(outputs) == len(rows)
    if labels.numel() != len(rows) or not (is_one_each or is_by_class):
        raise wrong(
            f"of the shapes {list(labels.shape)} and {list(outputs.shape)} for {len(rows)} "
            "samples. Give one label, and one value or one row of logits, for each"
        )
    if given.logits is None:
        labels, outputs = labels.flatten().double(), outputs.flatten().double()
    else:
        outputs = functional.pad(outputs.view(-1, 1), (1, 0)) if is_one_each else outputs
        classes = len(task.info.get("classes") or ())
        if outputs.shape[1] < classes or (labels % 1).any():
            raise wrong(f"whose logits or labels are not those of {classes} classes")
        labels, outputs = labels.flatten().long(), outputs.float()
        if labels.min() < 0 or labels.max() >= outputs.shape[1]:
            raise wrong(f"with labels outside 0 to {outputs.shape[1] - 1}")
    samples = [row[0].sample for row in rows]
    keys, groups = [int(s[KEY]) for s in samples], [s.get(GROUP) for s in samples]
    return BatchPredictions(keys, groups, labels.numpy().copy(), outputs.numpy().copy())


def places_of(splits: dict[str, ShardDataset], keys: dict[str, list[int]]) -> list[Record]:
    """Say where the samples with these keys are in their sources. All rows get the same columns."""
    places: list[Record] = []
    for name, split in splits.items():
        origins = Origins.read(split.dataset_folder)
        own = origins.columns(keys[name]) if origins else [{"sample": key} for key in keys[name]]
        places += [{"dataset": name} | place for place in own] if name else own
    columns = dict.fromkeys(column for place in places for column in place)
    return [columns | place for place in places]


@dataclass(frozen=True)
class HeldOut:
    keys: list[int]
    groups: list[str | None]
    labels: np.ndarray
    outputs: np.ndarray
    classes: list[str]
    """Empty for a regressor."""
    positive: int = 1
    """Of two classes, the one that F1 and the like are about."""

    @classmethod
    def joined(cls, batches: list[BatchPredictions], info: Record) -> "HeldOut":
        outputs = np.concatenate([batch.outputs for batch in batches])
        named = list(map(str, info.get("classes") or ()))
        return cls(
            [key for batch in batches for key in batch.keys],
            [group for batch in batches for group in batch.groups],
            np.concatenate([batch.labels for batch in batches]),
            outputs,
            [*named, *map(str, range(len(named), outputs.shape[1]))] if outputs.ndim == 2 else [],
            named.index(info["positive"]) if "positive" in info else 1,
        )

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.outputs.argmax(1) if self.classes else self.outputs

    @cached_property
    def probabilities(self) -> np.ndarray:
        return torch.tensor(self.outputs).double().softmax(1).numpy()

    def _rows(self, places: list[Record]) -> Iterator[Record]:
        has_groups = any(self.groups)
        has_room = self.outputs.size <= _MOST_PROBABILITIES_WRITTEN
        columns = [f"probability_{name}" for name in self.classes]
        for number, row in enumerate(places):
            label, predicted = self.labels[number].item(), self.predicted[number].item()
            if self.classes:
                chances = self.probabilities[number].tolist()
                row |= {"label": self.classes[label], "prediction": self.classes[predicted]}
                row["probability"] = chances[predicted]
                row.update(zip(columns, chances, strict=True) if has_room else ())
            else:
                row |= {"label": label, "prediction": predicted}
            yield row | {"group": self.groups[number]} if has_groups else row

    def write(self, path: Path, places: list[Record]) -> None:
        rows = self._rows(places)
        first = next(rows)
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write_csv(file, list(first), itertools.chain([first], rows))
