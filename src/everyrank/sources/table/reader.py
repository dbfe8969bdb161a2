"""Reads `kind: table`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.errors import BadFile, DataError
from everyrank.panels import Panel
from everyrank.shards.codec import Sample
from everyrank.shards.reader import ShardDataset
from everyrank.sources.base import Item, Reader, Rejected, Source
from everyrank.sources.listing import with_suffix
from everyrank.sources.own_splits import OwnSplits
from everyrank.sources.table.settings import Table
from everyrank.sources.table.sheet import Sheet

_DEMO_SIDE = 16
_MOST_CLASSES = 1000
_MOST_COLUMNS_SHOWN = 10


def _numbers_first(label: str) -> tuple[float, str]:
    is_number = label.removeprefix("-").replace(".", "", 1).isdecimal()
    return (float(label) if is_number else math.inf, label)


class TableReader(Reader):
    dataset: Table

    def open_bundled(self) -> Source:
        random = np.random.RandomState(0)
        features = random.standard_normal((_DEMO_SIDE, _DEMO_SIDE)).astype(np.float32)
        labels = random.permutation(_DEMO_SIDE) % 2
        rows = zip(features, labels.tolist(), strict=True)
        info = {"classes": ["0", "1"], "columns": [f"x{number}" for number in range(_DEMO_SIDE)]}
        return Source([Item({"features": row, "label": label}) for row, label in rows], None, info)

    def open_files(self, files: dict[str, Path]) -> Source:
        tables = with_suffix(files, ".csv", ".tsv") if len(files) > 1 else files
        sheets = {name: Sheet(path, self.dataset, self.texts) for name, path in tables.items()}
        columns = next((sheet.columns for sheet in sheets.values()), [])
        for sheet in sheets.values():
            if odd := set(columns) ^ set(sheet.columns):
                raise DataError(
                    f"{sheet.path}: its columns differ from the other files' in "
                    f"{', '.join(sorted(odd))}. Give every file the same columns."
                )
        found = {label for sheet in sheets.values() for label in sheet.labels()}
        if len(found) > _MOST_CLASSES:
            raise DataError(
                f"{self.dataset.source}: the column '{self.dataset.label}' has {len(found):,} "
                f"different values, and a label names one of at most {_MOST_CLASSES} classes. "
                "Choose another with label:"
            )
        labels = {name: label for label, name in enumerate(sorted(found, key=_numbers_first))}

        def items() -> Iterator[Item | Rejected]:
            own_splits = OwnSplits(sheets, by_file_name=True)
            for name, sheet in sheets.items():
                split = own_splits.of(name)
                for line, cells in sheet.rows():
                    try:
                        features, label = sheet.parse(cells, columns)
                        yield Item({"features": features, "label": labels[label]}, split)
                    except BadFile as error:
                        yield Rejected(f"{name}, line {line}", str(error))

        return Source(items(), None, {"classes": list(labels), "columns": columns})

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        # Summing distances from the first row keeps the variance accurate for large values.
        origin = train[0]["features"].astype(np.float64)
        total, squares = np.zeros_like(origin), np.zeros_like(origin)
        for sample in train:
            distance = sample["features"] - origin
            total += distance
            squares += distance**2
        shift = total / len(train)
        std = np.sqrt(np.maximum(squares / len(train) - shift**2, 0))
        return {"mean": (origin + shift).tolist(), "std": np.where(std > 0, std, 1).tolist()}

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        def row(sample: Sample) -> dict[str, Any]:
            columns, values = info["columns"][:_MOST_COLUMNS_SHOWN], sample["features"].tolist()
            label = info["classes"][sample["label"]]
            return dict(zip(columns, values, strict=False)) | {"(label)": label}

        return Panel(rows=[row(sample) for sample in samples])
