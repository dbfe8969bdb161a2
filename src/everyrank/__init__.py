"""Distributed PyTorch experiments with the same weights on any number of ranks."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use: Snakemake loads this package, and torch alone takes seconds.
_PUBLIC = {
    "EveryrankError": "everyrank.errors",
    "Loss": "everyrank.tasks.base",
    "Mean": "everyrank.tasks.base",
    "ShardDataset": "everyrank.shards.reader",
    "ShardStream": "everyrank.shards.stream",
    "Task": "everyrank.tasks.base",
    "collate": "everyrank.shards.stream",
    "load_study": "everyrank.study.loading",
    "load_tables": "everyrank.report.table_files",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'everyrank' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
