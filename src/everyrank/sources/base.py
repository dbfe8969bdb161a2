"""The class that reads a kind of source, and what it yields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from everyrank.errors import BadFile, describe
from everyrank.own_code import load_reference
from everyrank.panels import Panel
from everyrank.shards.codec import KEY, Sample
from everyrank.shards.limits import Limits
from everyrank.shards.reader import ShardDataset
from everyrank.shards.zstd import CompressedTar
from everyrank.sources.own_splits import OwnSplits
from everyrank.sources.settings import DatasetKind
from everyrank.storage import sha256_of
from everyrank.text import Texts

_MOST_CHARACTERS_SHOWN = 300


@dataclass(frozen=True)
class Item:
    fields: Sample
    split: str | None = None
    """The split that the source itself puts this sample in."""
    identity: str | None = None
    """Samples of one identity, the checksum of their file, fall in the same split."""
    length: int = 1
    """Its number of tokens, if tasks may cut it into rows."""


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


class Reader(ABC):
    """Write `open_files`; the rest has defaults."""

    samples_shown = 4
    """How many samples `preview` gets."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        """The dataset's settings."""
        self.texts = Texts(dataset.encoding)
        """Open text files through this, so that their encodings are recorded."""

    @abstractmethod
    def open_files(self, files: dict[str, Path]) -> Source:
        """Read the source's files, which are given by their names below it."""

    def open_bundled(self) -> Source:
        """Read a `Bundled` source. Only a kind that lists one in `built_in` needs this."""
        raise NotImplementedError

    def read_shard(self, name: str, archive: CompressedTar) -> Iterator[Item | Rejected]:
        """Read an existing shard. Only a kind that can be `is_read_in_place` needs this."""
        raise NotImplementedError

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        """Return more `info` for tasks, such as statistics, from the training split alone."""
        return {}

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        """Show a few training samples in the report."""
        return Panel(rows=[_in_short(sample) for sample in samples])


def _in_short(sample: Sample) -> dict[str, str]:
    return {
        name: f"{value.dtype} {list(value.shape)}"
        if hasattr(value, "shape")
        else str(value)[:_MOST_CHARACTERS_SHOWN]
        for name, value in sample.items()
        if name != KEY
    }


def reader_of(dataset: DatasetKind) -> Reader:
    return load_reference(dataset.reader_reference)(dataset)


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
