"""Which tables of earlier releases were stored wrongly."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from everyrank.utils.corrections import Correction, Stored
from everyrank.utils.errors import EveryrankError

_MOST_BYTES_READ = 1 << 21


def _may_be_affected(info: dict[str, Any], files: dict[str, Path]) -> bool:
    """Tell from the record alone: is there a name that is a number, or a large or narrow column?"""
    categories = info.get("categories", {}).values()
    names = [*info.get("classes", ()), *(name for values in categories for name in values)]
    spreads = zip(info["mean"], info["std"], strict=True)
    return (
        any(name.lstrip("-")[:1].isdigit() for name in names)
        or any(abs(mean) + 1000 * std > min(2**24, 1200 * std) for mean, std in spreads)
        or "fill" in info  # Zeros in the gaps can hide how narrow a column is.
        or any(not name.lower().endswith((".csv", ".tsv")) for name in files)
    )


def _is_read_otherwise(stored: Stored) -> bool:
    """A small source is read again to tell. A large one is sharded again, which tells as well."""
    from everyrank.data.sources.base import reader_of  # Late: the reader imports these settings.
    from everyrank.data.sources.listing import source_files
    from everyrank.data.sources.registry import kind_named
    from everyrank.data.sources.settings import Bundled

    dataset = kind_named("table").model_validate(stored.dataset["settings"])
    if not isinstance(dataset.origin, Path):
        return not isinstance(dataset.origin, Bundled)
    with suppress(EveryrankError, OSError):  # Sharding will report what is wrong.
        files = source_files(dataset.origin)
        if not _may_be_affected(stored.dataset["info"], files):
            return False
        if sum(path.stat().st_size for path in files.values()) <= _MOST_BYTES_READ:
            reader: Any = reader_of(dataset)
            return not reader.open_files(files).files_read or reader.differs_from_old_releases
    return True


VALUES_AS_WRITTEN = Correction(
    "table-values-as-written",
    "codes such as 007 keep their spelling, numbers that float32 would join are kept apart, and "
    "in Parquet only a null is missing",
    _is_read_otherwise,
)
