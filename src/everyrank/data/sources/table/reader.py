"""Reads `kind: table`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.encoding import FLOAT64, Encoding, features_of
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.base import Batch, Item, Reader, Source
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.records.base import RecordFile, find, folded
from everyrank.data.sources.records.delimited import Delimited
from everyrank.data.sources.records.files import open_file, open_files, splits_of
from everyrank.data.sources.records.grid import Grid
from everyrank.data.sources.table import checks, fitting
from everyrank.data.sources.table.columns import Block, Columns
from everyrank.data.sources.table.parsed import ParsedTable, set_decimal_mark
from everyrank.data.sources.table.settings import Table
from everyrank.data.sources.table.spelling import Renamed, Spelling
from everyrank.data.sources.table.table_file import TableFile, lacks_label, refuse_data_as_header
from everyrank.utils.errors import DataError
from everyrank.utils.findings import reading as found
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


def _numeric_columns(info: dict[str, Any]) -> list[str]:
    """In `columns`, the one-hot columns follow these."""
    one_hot = sum(map(len, info.get("categories", {}).values()))
    return info["columns"][: len(info["columns"]) - one_hot]


def _lacks_features(name: str, file: RecordFile) -> str:
    return (
        f"{file.path}: no header names the run's columns, such as '{name}'. Add a header, or give "
        "the names in order as  columns: [first, second, ...]"
    )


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
        if self.trained_on:  # The dataset says how files are written, and the run what they mean.
            info = self.trained_on["info"]
            fixed = {
                "categories": tuple(info.get("categories", ())),
                "missing": self.trained_on["settings"].get("missing"),
                "label_type": "class" if "classes" in info else "number",
            }
            self.dataset = self.dataset.model_copy(update=fixed)
        opened = self._open(files)
        splits = splits_of(self, opened)
        self._files = {
            name: self._columns_of(file) for name, file in opened.items() if file.columns
        }
        if not self._files:
            return Source([], files_read=opened)
        first = next(iter(self._files.values()))
        table = self._parse(first)
        self._spelling = Spelling(first.decimal)
        renamed = {name: self._renamed(name, values) for name, values in table.names.items()}
        info = {"columns": first.numbers}
        if self.dataset.label_type != "number":
            labels = Counter[str]()
            for name, count in table.names[first.label].items():
                labels[renamed[first.label].get(name, name)] += count
            checks.check_classes(labels, self.dataset)
            info["classes"] = self._spelling.in_order(labels)
        if not self.trained_on:
            training = [name for name in table.rows if splits[name] in (None, "train")]
            checks.check_features(table, training, first, self.dataset)
        if precise := self._float64_columns(table, first):
            info["float64_columns"] = precise
        self._report_layout()
        return Source(self._batches(table, splits, info, renamed), None, info, opened)

    @property
    def _is_for_an_old_run(self) -> bool:
        """Such a run knows `007` as `7`, and took Parquet's `NA` for a missing value."""
        return bool(self.trained_on and knows_codes_as_numbers(self.trained_on))

    def _open(self, files: dict[str, Path]) -> dict[str, RecordFile]:
        dataset = self.dataset
        names = dataset.columns if dataset.columns or dataset.header is False else None
        if self.needs_labels or not self.trained_on:
            wanted = [dataset.label]
            opened = open_files(self, files, wanted, partial(lacks_label, dataset.label), names)
            for file in opened.values() if names is None and not dataset.header else ():
                if isinstance(file, Grid) and find(dataset.label, file.columns):
                    refuse_data_as_header(dataset.label, file)
            return opened
        wanted = [*_numeric_columns(self.trained_on["info"]), *dataset.categories]
        lists = [name.partition("[")[0] for name in wanted]
        opened = open_files(
            self,
            files,
            [*wanted, *lists, dataset.label],
            partial(_lacks_features, wanted[0]),
            names,
        )
        if names is not None:  # Without a header, only the width tells whether there is a label.
            width = len(wanted) + len({*dataset.ignore, *dataset.split.columns}) + 1
            names = names or tuple(str(place + 1) for place in range(width))
            for name, file in opened.items():
                if (
                    isinstance(file, Grid)
                    and max((len(c) for _, c in file.top), default=0) == len(names) - 1
                ):
                    others = [n for n in names if folded(n) != folded(dataset.label)]
                    opened[name] = open_file(self, name, file.path, names=others)
        return opened

    def _columns_of(self, file: RecordFile) -> Columns:
        trained = _numeric_columns(self.trained_on["info"]) if self.trained_on else None
        table = TableFile(file, self.dataset, reads_ignored=trained is not None)
        columns = Columns(table, self.dataset, self.needs_labels, trained)
        columns.believes_nulls &= not self._is_for_an_old_run
        return columns

    def _parse(self, first: Columns) -> ParsedTable:
        files = self._files.values()
        for columns in () if self.trained_on else files:
            columns.order_as(first)
        set_decimal_mark(files, self.dataset.decimal)
        orders = (self.trained_on or {}).get("date_columns", {})
        dates = set(orders) if self.trained_on else first.dates_among_numbers()
        names = _numeric_columns(self.trained_on["info"]) if self.trained_on else first.numbers
        places = {place: orders.get(name, "") for place, name in enumerate(names) if name in dates}
        for columns in files:
            columns.dates = {columns.numbers[place] for place in places}
        table = ParsedTable(self._files, self, places)
        if places:
            self.facts["date_columns"] = {names[n]: own for n, own in table.date_orders.items()}
        return table

    def _report_layout(self) -> None:
        for name, columns in self._files.items():
            file, unused = columns.table.file, abridged(columns.unused, 10)
            if isinstance(file, Delimited) and file.long_rows and self.dataset.quotes == "auto":
                lines = abridged(file.long_rows)
                found.LONG_CELLS.report(
                    f"{name}: quoted cells span several lines, from line {lines}."
                )
            if self.trained_on:
                if unused:
                    found.UNUSED_FIELDS.report(
                        f"{name}: the run does not read the columns {unused}."
                    )
                continue
            if unused:
                found.UNUSED_FIELDS.report(
                    f"the folders' names hold the partition columns {unused}, which are not used. "
                    f"Add  categories: [{unused}]  to use them, or list them under ignore:"
                )
            if strings := [n for n in columns.numeric if n in columns.table.strings]:
                found.COLUMN_TYPE.report(
                    f"the columns {abridged(strings, 10)} hold strings, which are read as numbers. "
                    "If they are codes, list them under categories: or ignore:"
                )
            if dates := sorted(columns.dates):
                found.COLUMN_TYPE.report(
                    f"the dates in {abridged(dates, 10)} are read as days since 1970. To test on "
                    f"the latest rows, add  split: {{order_by: {dates[0]}}}"
                )

    def _renamed(self, column: str, names: Counter[str]) -> Renamed:
        """Return the values of a column that count as another spelling's."""
        files = self._files.values()
        first = next(iter(files))
        if column == first.of_split.get(self.dataset.split.order_by or ""):
            return {}
        are_strings = all(column in columns.table.strings for columns in files)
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
            code = found.COLUMN_TYPE if renamed else found.SIMILAR_VALUES
            code.report(f"in the column '{column}', {warning}")
        return renamed

    def _float64_columns(self, table: ParsedTable, first: Columns) -> list[str]:
        if self.trained_on:
            return self.trained_on["info"].get("float64_columns", [])
        joined = {first.numbers[place]: n for place, n in table.joined_by_float32().items()}
        if joined:
            counts = (f"'{name}' ({now:,} of {was:,})" for name, (was, now) in joined.items())
            found.COLUMN_TYPE.report(
                f"float32 tells apart only some of the values of {', '.join(counts)}, so features "
                "are float64. A custom task should standardise them, and then call float()."
            )
        for place in np.flatnonzero(table.largest > _LARGEST_EXACT_INTEGER):
            found.ROUNDED_NUMBERS.report(
                f"the column '{first.numbers[place]}' has numbers that even float64 rounds, to "
                f"steps of {np.spacing(table.largest[place]):g}. If that is too coarse, subtract "
                "an offset; if they are ids, list the column under ignore:"
            )
        return list(joined)

    @property
    def _needs_encoding(self) -> bool:
        return bool(self._files and (self.dataset.missing or self.dataset.categories))

    def _batches(
        self,
        table: ParsedTable,
        splits: dict[str, str | None],
        info: dict[str, Any],
        renamed: dict[str, Renamed],
    ) -> Iterator[Batch]:
        classes = {name: place for place, name in enumerate(info.get("classes", ()))}
        rows_before = Counter[str]()
        for block in table.blocks():
            file, columns, count = block.file, self._files[block.file], len(block.numbers)
            names = {
                column: list(map(renamed[column].get, values, values))
                if renamed[column]
                else values
                for column, values in block.names.items()
            }
            labels = self._labels(block, names.get(columns.label, []), classes)
            fields: dict[str, Any] = {"features": block.numbers.astype(np.float32), "label": labels}
            if "float64_columns" in info:
                fields["features"] = fields[FLOAT64] = block.numbers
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
        return list(map(classes.get, names)) if block.targets is None else block.targets.tolist()

    def fit_to_training(self, train: Iterable[Sample]) -> Encoding | None:
        if self._needs_encoding:
            first = next(iter(self._files.values()))
            self._encoding = fitting.fit_encoding(train, first, self.dataset)
        return self._encoding

    def fitted_before(self, info: dict[str, Any]) -> Encoding | None:
        numbers = _numeric_columns(info)
        if not self._files and [f"x{number}" for number in range(_DEMO_SIDE)] != info["columns"]:
            raise DataError(f"{self.dataset.source}: has other columns than the run. Name a file.")
        if self._needs_encoding:
            self._encoding = Encoding(info["categories"], info.get("fill", [0.0] * len(numbers)))
        return self._encoding

    def warnings_of_fit(self) -> list[str]:
        if self._encoding:
            fitting.report_on(self._encoding)
        return []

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
            columns = _numeric_columns(info) + fitting.one_hot_columns(categories)
            changed |= {"categories": categories, "columns": columns}
        return info | changed

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        def row(sample: Sample) -> dict[str, Any]:
            columns, values = info["columns"][:_MOST_COLUMNS_SHOWN], features_of(sample).tolist()
            label = info["classes"][sample["label"]] if "classes" in info else sample["label"]
            return dict(zip(columns, values, strict=False)) | {"(label)": label}

        return Panel(rows=[row(sample) for sample in samples])
