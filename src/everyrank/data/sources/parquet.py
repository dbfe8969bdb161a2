"""The rows of a Parquet file."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from everyrank.utils.errors import DataError, describe, require

SUFFIXES = (".parquet", ".parq", ".pq")
ColumnType = Literal["string", "float", "list"]
_ROWS_AT_ONCE = 1024
_BYTES_AT_ONCE = 1 << 23
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require("pyarrow", "parquet", f"{path}: Parquet")
    from pyarrow import ArrowException, parquet

    try:
        # Unless it is given a buffer, pyarrow holds a whole group of rows, which can be the file.
        with parquet.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (ArrowException, OSError, ValueError) as error:
        # Not a matter for on_bad_file: nobody can say how many rows it has lost.
        raise DataError(
            f"{path}: is not a whole Parquet file ({describe(error)}). Download it again; "
            "in a clone of a Hugging Face repository, run: git lfs pull"
        ) from error


def column_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return [name for name in file.schema_arrow.names if not _PANDAS_INDEX.fullmatch(name)]


def column_types(path: Path) -> dict[str, ColumnType]:
    """Return the type of each column that holds strings, floats, or lists of numbers."""
    with _opened(path) as file:
        found = {column.name: _type_of(column.type) for column in file.schema_arrow}
    return {name: kind for name, kind in found.items() if kind}


def byte_columns(path: Path) -> list[str]:
    """Return the columns that hold files: as bytes, or as Hugging Face's `{bytes, path}`."""
    with _opened(path) as file:
        return [column.name for column in file.schema_arrow if _holds_bytes(column.type)]


def _holds_bytes(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return str(kind) in ("binary", "large_binary", "binary_view")


def _type_of(kind: Any) -> ColumnType | None:
    from pyarrow import types

    if types.is_dictionary(kind):
        return _type_of(kind.value_type)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        numeric = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
        return "list" if any(test(kind.value_type) for test in numeric) else None
    if str(kind) in ("string", "large_string", "string_view"):
        return "string"
    return "float" if types.is_floating(kind) else None


def partition_of(name: str) -> dict[str, str | None]:
    """Return the columns that a file's folders give it, as in `region=north/part-0.parquet`."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {
        unquote(column): None if value == _NULL_PARTITION else unquote(value)
        for column, equals, value in pairs
        if column and equals
    }


def class_names(path: Path) -> dict[str, list[str]]:
    """Return the names behind each column that Hugging Face's `datasets` stores as numbers."""
    with _opened(path) as file:
        stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: feature["names"]
        for column, feature in stored.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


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


def _rows_at_once(metadata: Any) -> int:
    size = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
    return max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * metadata.num_rows // max(1, size)))


def rows(path: Path, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
    with _opened(path) as file:
        at_once = _rows_at_once(file.metadata)
        for batch in file.iter_batches(at_once, columns=columns, use_threads=False):
            names, values = batch.schema.names, list(map(_values, batch.columns))
            for row in range(batch.num_rows):
                yield {name: column[row] for name, column in zip(names, values, strict=True)}
