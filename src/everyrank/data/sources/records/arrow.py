"""Parquet files, and Arrow files such as `save_to_disk` of Hugging Face's `datasets` writes."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everyrank.data.sources.base import Reader
from everyrank.data.sources.parts import EVERY_RECORD
from everyrank.data.sources.records.base import RecordFile, Records
from everyrank.utils.compression import plain_name
from everyrank.utils.errors import DataError, describe, require

_PARQUET = (".parquet", ".parq", ".pq")
SUFFIXES = (*_PARQUET, ".arrow", ".feather")
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 1 << 23
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@dataclass(frozen=True)
class UnreadableCell:
    """Stands for a value that Python cannot hold, so that only a reader that uses it fails."""

    reason: str


def _value(cell: Any) -> Any:
    from pyarrow import ArrowException, types

    try:
        return cell.as_py()
    except (ArrowException, OverflowError, ValueError) as error:
        if types.is_date(cell.type) or types.is_timestamp(cell.type):  # After the year 9999.
            with suppress(ArrowException):
                return cell.cast("string").as_py()
        return UnreadableCell(describe(error))


def _values(column: Any) -> list[Any]:
    from pyarrow import ArrowException

    try:
        return column.to_pylist()
    except (ArrowException, OverflowError, ValueError):
        return [_value(cell) for cell in column]


class ArrowFile(RecordFile):
    def __init__(self, reader: Reader, name: str, path: Path) -> None:
        super().__init__(reader, name, path)
        self._format = "Parquet" if plain_name(name).lower().endswith(_PARQUET) else "Arrow"
        require("pyarrow", "parquet", f"{path}: {self._format}")
        with self._opened() as (schema, _):
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        self.columns = [name for name in schema.names if not _PANDAS_INDEX.fullmatch(name)]
        self.classes = {
            column: feature["names"]
            for column, feature in features.get("info", {}).get("features", {}).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        of_bytes = re.compile(r"(large_)?binary(_view)?$|struct<(.*, )?bytes: ")
        self.byte_columns = [column.name for column in schema if of_bytes.match(str(column.type))]
        """Those that hold files: as bytes, or as Hugging Face's `{bytes, path}`."""

    @contextmanager
    def _opened(self, columns: list[str] | None = None) -> Iterator[tuple[Any, Iterator[Any]]]:
        """Give the schema and the batches."""
        from pyarrow import ArrowException, ipc, parquet

        try:
            with self._seekable.open("rb") as file:
                if self._format == "Parquet":
                    # Without a buffer, pyarrow holds a whole group of rows, which can be the file.
                    table = parquet.ParquetFile(
                        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                    )
                    groups = map(table.metadata.row_group, range(table.num_row_groups))
                    size = sum(group.total_byte_size for group in groups) + 1
                    rows = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * table.metadata.num_rows // size + 1)
                    batches = table.iter_batches(rows, columns=columns, use_threads=False)
                    yield table.schema_arrow, batches
                elif file.peek(6).startswith(b"ARROW1"):
                    table = ipc.open_file(file)
                    yield table.schema, map(table.get_batch, range(table.num_record_batches))
                else:
                    file.seek(-len(_END_OF_STREAM), 2)
                    if file.read() != _END_OF_STREAM:  # pyarrow accepts a cut between batches.
                        raise ValueError("its end is missing")
                    file.seek(0)
                    yield (table := ipc.open_stream(file)).schema, iter(table)
        except (ArrowException, OSError, ValueError) as error:
            raise DataError(
                f"{self.path}: is not a whole {self._format} file ({describe(error)}). Download it "
                "again; in a clone of a Hugging Face repository, run: git lfs pull"
            ) from error

    def records(self, places: range = EVERY_RECORD, columns: Collection[str] = ()) -> Records:
        self._refuse_repeated_names()
        names, number = [name for name in self.columns if name in columns] or self.columns, 0
        with self._opened(names) as (_, batches):
            for batch in batches:
                batch.validate(full=True)  # Nothing else checks the offsets in an Arrow file.
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    some = batch.slice(start, _ROWS_AT_ONCE)
                    for row in zip(*(_values(some[name]) for name in names), strict=True):
                        yield (number := number + 1), dict(zip(names, row, strict=True))
