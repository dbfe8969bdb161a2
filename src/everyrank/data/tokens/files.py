"""The files of a tokenized split. There is a part for each shard, so that jobs can share them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from everyrank.data.shards.manifest import MANIFEST
from everyrank.utils.storage import Record, read_record

TOKENS = "tokens"
"""The folder beside a dataset's splits that has the tokens of each tokenizer."""


@dataclass(frozen=True)
class ShardTokens:
    folder: Path
    shard: int

    @property
    def tokens(self) -> Path:
        return self.folder / f"shard_{self.shard:06}.tokens"

    @property
    def index(self) -> Path:
        """For each document: its key, and where its tokens start and stop."""
        return self.tokens.with_suffix(".index")

    @property
    def record(self) -> Path:
        """It is written last, and so marks the part as complete."""
        return self.tokens.with_suffix(".json")

    @property
    def files(self) -> tuple[Path, ...]:
        return self.tokens, self.index, self.record


def listed_parts(folder: Path) -> list[Record]:
    return read_record(folder / MANIFEST, "tokens")["parts"]


def is_complete(folder: Path) -> bool:
    if not (folder / MANIFEST).exists():
        return False
    present = set(folder.iterdir())
    return all(
        present.issuperset(ShardTokens(folder, p["shard"]).files) for p in listed_parts(folder)
    )


def changed_files(
    folder: Path, part: Record, checksum: Callable[[Path], str], since: float = 0
) -> list[Path]:
    """Return those of a part's files that differ from its record, among the ones touched since."""
    return [
        path
        for name, sha256 in part["sha256"].items()
        if not (path := folder / name).exists()
        or (path.stat().st_ctime > since and checksum(path) != sha256)
    ]
