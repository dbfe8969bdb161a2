"""What every kind of source yields."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from everyrank.errors import BadFile, describe
from everyrank.shards.codec import Sample
from everyrank.sources.own_splits import OwnSplits
from everyrank.storage import sha256_of
from everyrank.study.datasets import Limits


@dataclass(frozen=True)
class Item:
    fields: Sample
    split: str | None = None
    """The split that the source itself puts this sample in."""
    identity: str | None = None
    """Samples of one identity, the checksum of their file, fall in the same split."""


@dataclass(frozen=True)
class Rejected:
    file: str
    reason: str


@dataclass
class Source:
    items: Iterable[Item | Rejected]
    count: int | None = None
    info: dict[str, Any] = field(default_factory=dict)
    """What tasks need to know about the data. It is complete once `items` is exhausted."""


def one_sample_each(
    files: dict[str, Path],
    read: Callable[[str, Path], Sample],
    limits: Limits,
    listed_splits: Mapping[str, str | None] = MappingProxyType({}),
) -> Iterator[Item | Rejected]:
    """Turn every file into a sample or a rejection, never into nothing."""
    own_splits = OwnSplits(files)
    for name, path in files.items():
        try:
            size = path.stat().st_size
            if size == 0:
                raise BadFile("the file is empty")
            if size > limits.member_bytes:
                raise BadFile(f"has {size:,} bytes; if that is right, raise limits.member_mb")
            split = listed_splits.get(name) or own_splits.of(name)
            yield Item(read(name, path) | {"source": name}, split, sha256_of(path))
        except BadFile as error:
            yield Rejected(name, str(error))
        except Exception as error:  # Parsers raise anything on bad input; each is reported by name.
            yield Rejected(name, f"cannot be read ({describe(error)})")
