"""The rows of a Parquet file."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from everyrank.utils.errors import DataError, describe, require

SUFFIXES = (".parquet", ".parq", ".pq")
_ROWS_AT_ONCE = 1024
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require("pyarrow", "parquet", f"{path}: Parquet")
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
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


def class_names(path: Path) -> dict[str, list[str]]:
    """Return the names behind each column that Hugging Face's `datasets` stores as numbers."""
    with _opened(path) as file:
        stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: feature["names"]
        for column, feature in stored.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def rows(path: Path, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
    with _opened(path) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
            yield from batch.to_pylist()
