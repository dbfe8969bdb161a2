"""Reads `kind: table`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.encoding import FLOAT64, Encoding, features_of
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources import records
from everyrank.data.sources.base import Batch, Item, Reader, Source
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.table import as_trained, fitting
from everyrank.data.sources.table.columns import Block, Columns
from everyrank.data.sources.table.names import find
from everyrank.data.sources.table.parsed import ParsedBlocks
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.sheet import open_sheet
from everyrank.data.sources.table.spelling import Renamed, Spelling
from everyrank.data.sources.table.survey import Survey, check_classes, decimal_mark
from everyrank.utils.errors import DataError
from everyrank.utils.migrations import knows_codes_as_numbers
from everyrank.utils.panels import Panel

_DEMO_SIDE = 16
_MOST_COLUMNS_SHOWN = 10
_NUMBERS_AT_ONCE = 1 << 18
_NUMBERS_FOR_A_SAMPLE = 32  # What its dict takes, beside its features.
_LARGEST_EXACT_INTEGER = 2**53


def _contents(numbers: np.ndarray, categories: list[list[str]] | None) -> list[int]:
    """Equal for rows with equal features, whatever their labels, without encoding them twice."""
    return [
        xxhash.xxh3_64_intdigest(row.tobytes() + repr(own).encode())
        for row, own in zip(numbers, categories or [[]] * len(numbers), strict=True)
    ]


class TableReader(Reader):
    dataset: Table
    _files: dict[str, Columns] = {}
    _encoding: Encoding | None = None
    _spelling = Spelling(".")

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
        tables = records.chosen_files(
            self, files, lambda f: records.record_files(f, ".csv", ".tsv")
        )
        splits = records.splits_of(self, tables)
        self._files = {name: self._open(name, path) for name, path in tables.items()}
        if not self._files:
            return Source([], files_read=tables)
        first = next(iter(self._files.values()))
        if not self.trained_on:
            for columns in self._files.values():
                columns.order_as(first)
        decimal = decimal_mark(self._files.values(), dataset)
        for columns in self._files.values():
            columns.decimal = columns.sheet.decimal or decimal
        self._spelling = Spelling(first.decimal)
        survey = Survey(self._files, self)
        if not self.trained_on:  # Its advice is about settings that a finished run has fixed.
            survey.text_columns.refuse(first.numbers)
        self._warn_of_layout(first)
        renamed = {name: self._renamed(name, found) for name, found in survey.names.items()}
        info: dict[str, Any] = {"columns": first.numbers}
        if dataset.label_type != "number":
            labels = Counter[str]()
            for name, count in survey.names.get(first.label, Counter()).items():
                labels[renamed[first.label].get(name, name)] += count
            check_classes(labels, dataset)
            info["classes"] = self._spelling.in_order(labels)
        if precise := self._float64_columns(survey, first):
            info["float64_columns"] = precise
        return Source(self._batches(survey.blocks, splits, info, renamed), None, info, tables)

    @property
    def _is_for_an_old_run(self) -> bool:
        """Such a run knows `007` as `7`, and took Parquet's `NA` for a missing value."""
        return bool(self.trained_on and knows_codes_as_numbers(self.trained_on))

    def _open(self, name: str, path: Path) -> Columns:
        if not self.trained_on:
            return Columns(open_sheet(name, path, self.dataset, self.texts), self.dataset)
        columns, others = as_trained.open_columns(
            name, path, self.dataset, self.texts, self.trained_on["info"], self.needs_labels
        )
        columns.believes_nulls &= not self._is_for_an_old_run
        if others:
            self.warnings.append(
                f"{name}: the run does not read the columns {abridged(others, 10)}."
            )
        return columns

    def _warn_of_layout(self, first: Columns) -> None:
        for name, columns in self._files.items():
            # Two stray quotes can make a valid cell, and not every such cell looks like rows.
            if (lines := sorted(columns.sheet.long_rows)) and self.dataset.quotes == "auto":
                self.warnings.append(
                    f"{name}: quoted cells span several lines, from line {abridged(lines)}. Check "
                    "that those quotes are meant, and then add  quotes: always"
                )
        if self.trained_on:
            return
        if unused := ", ".join(first.unused_partitions):
            self.warnings.append(
                f"the folders' names hold the partition columns {unused}, which are not used. Add  "
                f"categories: [{unused}]  to use them, or list them under ignore:"
            )
        if strings := [name for name in first.numbers if first.sheet.types.get(name) == "string"]:
            self.warnings.append(
                f"the columns {abridged(strings, 10)} hold strings, which are read as numbers. If "
                "they are codes, list them under categories: or ignore:"
            )

    def _renamed(self, column: str, names: Counter[str]) -> Renamed:
        """Return the values of a column that count as another spelling's."""
        files = self._files.values()
        first = next(iter(files))
        if column == first.of_split.get(self.dataset.split.order_by or ""):
            return {}
        are_strings = all(columns.sheet.types.get(column) == "string" for columns in files)
        known = None
        if self.trained_on:
            info = self.trained_on["info"]
            by_column = {
                find(k, first.categories): v for k, v in info.get("categories", {}).items()
            }
            known = info.get("classes") if column == first.label else by_column.get(column)
        if known is None:
            renamed, warning = self._spelling.join(names, are_strings)
        elif are_strings and not self._is_for_an_old_run:
            renamed, warning = {}, None
        else:
            renamed, warning = self._spelling.as_known(names, known, self._is_for_an_old_run)
        if warning:
            self.warnings.append(f"in the column '{column}', {warning}")
        return renamed

    def _float64_columns(self, survey: Survey, first: Columns) -> list[str]:
        if self.trained_on:
            return self.trained_on["info"].get("float64_columns", [])
        joined = {first.numbers[place]: n for place, n in survey.joined_by_float32().items()}
        if joined:
            counts = (f"'{name}' ({now:,} of {was:,})" for name, (was, now) in joined.items())
            self.warnings.append(
                f"float32 tells apart only some of the values of {', '.join(counts)}. Samples "
                f"also have the field {FLOAT64}, which mlp reads; a custom task should too."
            )
        for place in np.flatnonzero(survey.largest > _LARGEST_EXACT_INTEGER):
            self.warnings.append(
                f"the column '{first.numbers[place]}' has numbers that even float64 rounds, to "
                f"steps of {np.spacing(survey.largest[place]):g}. If that is too coarse, subtract "
                "an offset; if they are ids, list the column under ignore:"
            )
        return list(joined)

    @property
    def _needs_encoding(self) -> bool:
        return bool(self._files and (self.dataset.missing or self.dataset.categories))

    def _batches(
        self,
        blocks: ParsedBlocks,
        splits: dict[str, str | None],
        info: dict[str, Any],
        renamed: dict[str, Renamed],
    ) -> Iterator[Batch]:
        classes = {name: place for place, name in enumerate(info.get("classes", ()))}
        rows_before = Counter[str]()
        for file, block in blocks:
            columns, count = self._files[file], len(block.numbers)
            names = {
                column: list(map(renamed[column].get, values, values))
                for column, values in block.names.items()
            }
            labels = self._labels(block, names.get(columns.label, []), classes)
            fields: dict[str, Any] = {"features": block.numbers.astype(np.float32), "label": labels}
            if "float64_columns" in info:
                fields[FLOAT64] = block.numbers
            if self._needs_encoding:
                of_rows = zip(labels, *(names[name] for name in columns.categories), strict=True)
                fields["categories"] = [categories for _, *categories in of_rows]
            yield Batch(
                fields,
                splits[file],
                _contents(block.numbers, fields.get("categories")),
                file,
                rows_before[file] + 1,
                {name: names[own] for name, own in columns.of_split.items()},
                block.passed_through,
                block.rejected,
            )
            rows_before[file] += count

    def _labels(self, block: Block, names: list[str], classes: dict[str, int]) -> list[Any]:
        if not self.needs_labels:
            return [0.0 if self.dataset.label_type == "number" else 0] * len(block.numbers)
        return block.targets or list(map(classes.get, names))

    def fit_to_training(self, train: Iterable[Sample]) -> Encoding | None:
        if self._needs_encoding:
            first = next(iter(self._files.values()))
            self._encoding = fitting.fit_encoding(train, first, self.dataset)
        return self._encoding

    def fitted_before(self, info: dict[str, Any]) -> Encoding | None:
        numbers = as_trained.numeric_columns(info)
        if not self._files and [f"x{number}" for number in range(_DEMO_SIDE)] != info["columns"]:
            raise DataError(f"{self.dataset.source}: has other columns than the run. Name a file.")
        if self._needs_encoding:
            self._encoding = Encoding(info["categories"], info.get("fill", [0.0] * len(numbers)))
        return self._encoding

    def warnings_of_fit(self) -> list[str]:
        return list(fitting.warnings_of(self._encoding)) if self._encoding else []

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        has_targets = isinstance(train[0]["label"], float)

        def numbers_at(positions: range) -> np.ndarray:
            samples = [train[position] for position in positions]
            features = np.array(list(map(features_of, samples)))
            return np.c_[features, [s["label"] for s in samples]] if has_targets else features

        everything = range(len(train))
        step = 1 + _NUMBERS_AT_ONCE // (_NUMBERS_FOR_A_SAMPLE + len(features_of(train[0])))
        spans = (everything[start : start + step] for start in everything[::step])
        mean, std = fitting.mean_and_std(self.map(numbers_at, spans, batch=1))
        info: dict[str, Any] = {"mean": mean, "std": std}
        if has_targets:
            info |= {"label_mean": mean.pop(), "label_std": std.pop()}
        if encoding := self._encoding:
            numbers, categories = next(iter(self._files.values())).numbers, encoding.categories
            info |= {"columns": numbers + fitting.one_hot_columns(categories)}
            info |= {"categories": categories}
            info |= {"fill": encoding.fill.tolist()} if self.dataset.missing else {}
        return info

    def fingerprinted(self, info: dict[str, Any]) -> dict[str, Any]:
        """A file that writes the class 1 as 1.0 holds the same data."""
        plain, changed = self._spelling.plain, dict[str, Any]()
        if "classes" in info:
            changed["classes"] = list(map(plain, info["classes"]))
        if "categories" in info:
            categories = {name: list(map(plain, own)) for name, own in info["categories"].items()}
            columns = as_trained.numeric_columns(info) + fitting.one_hot_columns(categories)
            changed |= {"categories": categories, "columns": columns}
        return info | changed

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        def row(sample: Sample) -> dict[str, Any]:
            columns, values = info["columns"][:_MOST_COLUMNS_SHOWN], features_of(sample).tolist()
            label = info["classes"][sample["label"]] if "classes" in info else sample["label"]
            return dict(zip(columns, values, strict=False)) | {"(label)": label}

        return Panel(rows=[row(sample) for sample in samples])
