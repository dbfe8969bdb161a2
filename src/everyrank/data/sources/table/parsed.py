"""Keeps a table's rows on disk once they are parsed, so that they are parsed only once."""

import json
import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import numpy as np

from everyrank.data.sources.base import Rejected
from everyrank.data.sources.table.columns import Block


class ParsedBlocks:
    """Add all blocks, and then go through them, each with the name of its file."""

    def __init__(self, scratch: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._blocks: list[tuple[str, tuple[int, ...], int, int]] = []

    def add(self, file: str, block: Block) -> None:
        rejected = [(place, astuple(entry)) for place, entry in block.rejected.items()]
        rest = json.dumps([block.names, block.targets, block.passed_through, rejected]).encode()
        numbers_size = self._file.write(block.numbers.tobytes())
        self._blocks.append((file, block.numbers.shape, numbers_size, self._file.write(rest)))

    def __iter__(self) -> Iterator[tuple[str, Block]]:
        self._file.flush()
        offset = 0
        for file, shape, numbers_size, rest_size in self._blocks:
            data = os.pread(self._file.fileno(), numbers_size + rest_size, offset)
            offset += numbers_size + rest_size
            numbers = np.ndarray(shape, np.float64, data)
            names, targets, passed_through, faults = json.loads(data[numbers_size:])
            rejected = {place: Rejected(*entry) for place, entry in faults}
            yield file, Block(numbers, names, targets, passed_through, rejected)
