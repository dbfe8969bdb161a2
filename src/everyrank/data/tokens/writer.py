"""Tokenizes the shards of a split that have no tokens yet, and audits the result."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from filelock import FileLock

from everyrank.core.order import share
from everyrank.data.arrays import CheckedArray, writing_array
from everyrank.data.shards.codec import Sample
from everyrank.data.shards.manifest import MANIFEST
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.tokens.files import ShardTokens, changed_files
from everyrank.utils.errors import ShardError, bullets
from everyrank.utils.progress import Progress, echo
from everyrank.utils.storage import Record, read_record, sha256_of, write_record


class Tokenizer(Protocol):
    @property
    def dtype(self) -> str: ...

    def stream(
        self, samples: Iterable[Sample], cores: int
    ) -> Iterator[tuple[np.ndarray, int | None]]:
        """Yield the tokens in pieces, each with its sample's key if it ends that, or else None."""


class TokenWriter:
    def __init__(self, split: ShardDataset, folder: Path, tokenizer: Tokenizer, cores: int) -> None:
        self._split, self.folder, self._tokenizer, self._cores = split, folder, tokenizer, cores
        ends = np.cumsum([shard.samples for shard in split.manifest.shards]).tolist()
        self._positions = {
            ShardTokens(folder, number): range(end - shard.samples, end)
            for number, (shard, end) in enumerate(zip(split.manifest.shards, ends, strict=True))
            if shard.samples
        }

    def write_missing(self, job: int = 0, jobs: int = 1) -> None:
        """Write one job's share of the parts. Those that a killed job has finished stay."""
        self.folder.mkdir(parents=True, exist_ok=True)
        own = list(self._positions)[share(len(self._positions), job, jobs)]
        missing = [part for part in own if not all(map(Path.exists, part.files))]
        if not missing:
            return
        samples = (self._split[place] for part in missing for place in self._positions[part])
        pieces = self._tokenizer.stream(samples, self._cores)
        name = f"tokenize {self._split.folder.parent.name} {self._split.folder.name}"
        progress = Progress(name, sum(len(self._positions[part]) for part in missing), "document")
        for part in missing:
            self._write(part, pieces, progress)
        if next(pieces, None):
            raise ShardError(f"{self.folder}: the tokenizer has returned more than it was given")

    def _write(
        self, part: ShardTokens, pieces: Iterator[tuple[np.ndarray, int | None]], progress: Progress
    ) -> None:
        index: list[tuple[int, int, int]] = []
        start = stop = 0
        with writing_array(part.tokens, self._tokenizer.dtype) as append:
            while len(index) < len(self._positions[part]):
                tokens, key = next(pieces)
                append(tokens)
                stop += len(tokens)
                if key is not None:
                    index.append((key, start, stop))
                    start = stop
                    progress.advance()
        with writing_array(part.index, "<i8") as append:
            append(np.array(index))
        checksums = {path.name: sha256_of(path) for path in (part.tokens, part.index)}
        record = {"shard": part.shard, "samples": len(index), "tokens": stop, "sha256": checksums}
        write_record(part.record, "tokens-part", record)

    def _fault(self, part: ShardTokens) -> str | None:
        if changed := changed_files(self.folder, _record_of(part), sha256_of):
            return f"{changed[0]}: is cut short or changed"
        index, places = CheckedArray(part.index), self._positions[part]
        keys = self._split.index["key"][places.start : places.stop].astype(np.int64)
        if not np.array_equal(index.read(0, len(index))[::3], keys):
            return f"{part.index}: lists other samples than its shard has"
        return None

    def finish(self) -> Record:
        """Write what is missing or damaged, and then the manifest, which is returned."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            for leftover in self.folder.glob(".*.partial"):
                leftover.unlink()
            self.write_missing()
            if faults := {part: fault for part in self._positions if (fault := self._fault(part))}:
                echo(f"these tokens are written again from the shards:{bullets(faults.values())}")
                for part in faults:
                    part.record.unlink()
                self.write_missing()
                if again := list(filter(None, map(self._fault, faults))):
                    raise ShardError(f"the tokens failed their audit twice:{bullets(again)}")
            parts = list(map(_record_of, self._positions))
            totals = {key: sum(part[key] for part in parts) for key in ("samples", "tokens")}
            manifest = {"fingerprint": self._split.manifest.fingerprint, **totals, "parts": parts}
            write_record(self.folder / MANIFEST, "tokens", manifest)
        return manifest


def _record_of(part: ShardTokens) -> Record:
    record = read_record(part.record, "tokens-part")
    return {key: record[key] for key in ("shard", "samples", "tokens", "sha256")}
