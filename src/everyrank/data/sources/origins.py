"""Where each sample is in its source. It is stored beside the shards, outside the fingerprint."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from everyrank.utils.storage import Record

ORIGIN_ROW = np.dtype([("file", "<u4"), ("row", "<u8"), ("is_whole_file", "?")])
_ROWS, _FILES = "origins.npy", "origins.json"


@dataclass(frozen=True)
class Origins:
    rows: np.ndarray
    """By the samples' keys."""
    files: list[str | None]

    def write(self, folder: Path) -> None:
        np.save(folder / _ROWS, self.rows)
        (folder / _FILES).write_text(json.dumps(self.files))

    @classmethod
    def read(cls, folder: Path) -> "Origins | None":
        """Return None for the shards of a release that stored no origins."""
        if not (folder / _ROWS).exists():
            return None
        return cls(np.load(folder / _ROWS), json.loads((folder / _FILES).read_bytes()))

    def columns(self, keys: Iterable[int]) -> list[Record]:
        """Return `file` and `row`. Whole files need no row, and the rows of one file no file."""
        has_rows = not (self.rows["is_whole_file"] & (self.rows["row"] == 1)).all()
        has_files = len(self.files) > 1 or not has_rows
        return [
            ({"file": self.files[file]} if has_files else {}) | ({"row": row} if has_rows else {})
            for file, row, _ in map(self.rows.item, keys)
        ]
