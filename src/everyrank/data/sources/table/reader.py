"""Reads `kind: table`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources import records
from everyrank.data.sources.base import Item, Origin, Reader, Rejected, Source
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.labels import in_class_order
from everyrank.data.sources.table import as_trained, survey
from everyrank.data.sources.table.columns import Columns, Values
from everyrank.data.sources.table.encoding import Encoding, fit_encoding
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.sheet import open_sheet
from everyrank.utils.errors import BadFile, DataError
from everyrank.utils.panels import Panel

_DEMO_SIDE = 16
_MOST_COLUMNS_SHOWN = 10
_ROWS_AT_ONCE = 512


def _mean_and_std(rows: Iterable[np.ndarray]) -> tuple[list[float], list[float]]:
    # Summing distances from the first row keeps the variance accurate for large values.
    remaining, count = iter(rows), 1
    origin = next(remaining).astype(np.float64)
    total, squares = np.zeros_like(origin), np.zeros_like(origin)
    for row in remaining:
        distance = row - origin
        total += distance
        squares += distance**2
        count += 1
    shift = total / count
    std = np.sqrt(np.maximum(squares / count - shift**2, 0))
    return (origin + shift).tolist(), np.where(std > 0, std, 1).tolist()


class TableReader(Reader):
    dataset: Table
    _files: dict[str, Columns] = {}
    _encoding: Encoding | None = None

    def open_bundled(self) -> Source:
        random = np.random.RandomState(0)
        features = random.standard_normal((_DEMO_SIDE, _DEMO_SIDE)).astype(np.float32)
        labels = random.permutation(_DEMO_SIDE) % 2
        rows = zip(features, labels.tolist(), strict=True)
        info = {"classes": ["0", "1"], "columns": [f"x{number}" for number in range(_DEMO_SIDE)]}
        return Source([Item({"features": row, "label": label}) for row, label in rows], None, info)

    def open_files(self, files: dict[str, Path]) -> Source:
        if self.trained_on:
            self.dataset = as_trained.settings_as_trained(self.dataset, self.trained_on)
        dataset = self.dataset
        tables = records.record_files(files, ".csv", ".tsv") if len(files) > 1 else files
        splits = records.splits_of(self, tables)
        self._files = {name: self._open(name, path) for name, path in tables.items()}
        if not self._files:
            return Source([], files_read=tables)
        first = next(iter(self._files.values()))
        if not self.trained_on:
            for columns in self._files.values():
                columns.order_as(first)
        decimal = survey.decimal_mark(self._files.values(), dataset)
        for columns in self._files.values():
            columns.decimal = columns.sheet.decimal or decimal
        classes = self._survey(first.numbers)
        self._warn_of_long_rows()
        info = {"columns": first.numbers} | ({} if classes is None else {"classes": classes})
        return Source(self._items(splits, classes or []), None, info, tables)

    def _open(self, name: str, path: Path) -> Columns:
        if not self.trained_on:
            return Columns(open_sheet(path, self.dataset, self.texts), self.dataset)
        info = self.trained_on["info"]
        columns, others = as_trained.open_columns(
            path, self.dataset, self.texts, info, self.needs_labels
        )
        if others:
            self.warnings.append(
                f"{name}: the run does not read the columns {abridged(others, 10)}."
            )
        return columns

    def _parsed(self, columns: Columns) -> Iterator[tuple[int, Values | tuple[str, list[str]]]]:
        """Yield each row's line with its values, or with why it is bad and its cells."""

        def parse(row: tuple[int, list[str]]) -> tuple[int, Values | tuple[str, list[str]]]:
            line, cells = row
            try:
                return line, columns.parse(cells)
            except BadFile as error:
                return line, (str(error), cells)

        return self.map(parse, columns.sheet.rows(), _ROWS_AT_ONCE)

    def _survey(self, in_order: list[str]) -> list[str] | None:
        """Refuse a table that needs more settings. Return its classes, unless it has none."""
        text_columns, labels = survey.TextColumns(self.dataset), Counter[str]()
        for columns in self._files.values():
            for _, row in self._parsed(columns):
                if not isinstance(row, Values):
                    text_columns.count_bad_row(columns, row[1])
                    continue
                text_columns.count_good_row()
                if isinstance(row.label, str):
                    labels[row.label] += 1
        if not self.trained_on:  # Its advice is about settings that a finished run has fixed.
            text_columns.refuse(in_order)
        if self.dataset.label_type == "number":
            return None
        survey.check_classes(labels, self.dataset)
        return in_class_order(labels)

    def _warn_of_long_rows(self) -> None:
        """Two stray quotes can make a valid cell, and not every such cell looks like rows."""
        for name, columns in self._files.items():
            if (lines := sorted(columns.sheet.long_rows)) and self.dataset.quotes == "auto":
                self.warnings.append(
                    f"{name}: quoted cells span several lines, from line {abridged(lines)}. Check "
                    "that those quotes are meant, and then add  quotes: always"
                )

    @property
    def _needs_encoding(self) -> bool:
        return bool(self._files and (self.dataset.missing or self.dataset.categories))

    def _items(
        self, splits: dict[str, str | None], classes: list[str]
    ) -> Iterator[Item | Rejected]:
        places = {name: place for place, name in enumerate(classes)}
        for name, columns in self._files.items():
            for number, (line, row) in enumerate(self._parsed(columns), 1):
                if not isinstance(row, Values):
                    yield Rejected(f"{name}, {columns.sheet.place} {line}", row[0])
                    continue
                label = places[row.label] if isinstance(row.label, str) else row.label
                fields: Sample = {"features": np.array(row.numbers, np.float32), "label": label}
                if self._needs_encoding:
                    fields["categories"] = row.categories
                yield Item(fields, splits[name], origin=Origin(name, number, row.ignored))

    def fit_to_training(self, train: Iterable[Sample]) -> Callable[[Sample], Sample] | None:
        if self._needs_encoding:
            self._encoding = fit_encoding(train, next(iter(self._files.values())), self.dataset)
        return self._encoding

    def fitted_before(self, info: dict[str, Any]) -> Callable[[Sample], Sample] | None:
        numbers = as_trained.numeric_columns(info)
        if not self._files and [f"x{number}" for number in range(_DEMO_SIDE)] != info["columns"]:
            raise DataError(f"{self.dataset.source}: has other columns than the run. Name a file.")
        if self._needs_encoding:
            fill = np.array(info.get("fill", [0.0] * len(numbers)))
            self._encoding = Encoding(numbers, info["categories"], fill)
        return self._encoding

    def warnings_of_fit(self) -> list[str]:
        return list(self._encoding.warnings()) if self._encoding else []

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        mean, std = _mean_and_std(sample["features"] for sample in train)
        info: dict[str, Any] = {"mean": mean, "std": std}
        if isinstance(train[0]["label"], float):
            mean, std = _mean_and_std(np.array([sample["label"]]) for sample in train)
            info |= {"label_mean": mean[0], "label_std": std[0]}
        if encoding := self._encoding:
            info |= {"columns": encoding.columns, "categories": encoding.categories}
            info |= {"fill": encoding.fill.tolist()} if self.dataset.missing else {}
            self.warnings += encoding.warnings()
        return info

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        def row(sample: Sample) -> dict[str, Any]:
            columns, values = info["columns"][:_MOST_COLUMNS_SHOWN], sample["features"].tolist()
            label = info["classes"][sample["label"]] if "classes" in info else sample["label"]
            return dict(zip(columns, values, strict=False)) | {"(label)": label}

        return Panel(rows=[row(sample) for sample in samples])
