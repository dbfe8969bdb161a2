"""What every kind of source yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everyrank.errors import BadFile, describe
from everyrank.shards.codec import Sample
from everyrank.storage import sha256_of
from everyrank.study.datasets import Limits

_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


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


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(name.lower())


def split_of_folder(relative: str) -> str | None:
    return next(filter(None, map(split_named, relative.split("/")[:-1])), None)


def one_sample_each(
    files: dict[str, Path],
    read: Callable[[str, Path], Sample],
    limits: Limits,
    split_of: Callable[[str], str | None] = split_of_folder,
) -> Iterator[Item | Rejected]:
    """Turn every file into a sample or a rejection, never into nothing."""
    for name, path in files.items():
        try:
            size = path.stat().st_size
            if size == 0:
                raise BadFile("the file is empty")
            if size > limits.member_bytes:
                raise BadFile(f"has {size:,} bytes; if that is right, raise limits.member_mb")
            yield Item(read(name, path) | {"source": name}, split_of(name), sha256_of(path))
        except BadFile as error:
            yield Rejected(name, str(error))
        except Exception as error:  # Parsers raise anything on bad input; each is reported by name.
            yield Rejected(name, f"cannot be read ({describe(error)})")
