"""The class that reads a kind of source, and what it yields."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from traceback import walk_tb
from types import MappingProxyType
from typing import Any, TypeVar

from everyrank.data.shards.codec import KEY, Sample, content_hash, inputs_of
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.shards.zstd import CompressedTar
from everyrank.data.sources import workers
from everyrank.data.sources.named_splits import NamedSplits
from everyrank.data.sources.parts import Part
from everyrank.data.sources.settings import DatasetKind
from everyrank.utils.errors import BadFile, DataError, describe
from everyrank.utils.panels import Panel
from everyrank.utils.storage import Record, sha256_of
from everyrank.utils.text import TextOpener
from everyrank.utils.user_code import load_reference

_MOST_CHARACTERS_SHOWN = 300
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Origin:
    """Where a sample is in its source, for tables of predictions."""

    file: str | None
    row: int | None
    """Counted from 1 within the file, rejected ones included."""
    cells: Mapping[str, str] = field(default_factory=dict)
    """Of a table's columns that the model does not read, such as an id."""
    is_whole_file: bool = False

    def __str__(self) -> str:
        row = None if self.is_whole_file and self.row == 1 else f"row {self.row}"
        return ", ".join(filter(None, [self.file, row]))


@dataclass(frozen=True)
class Item:
    fields: Sample
    split: str | None = None
    """The split that the source itself puts this sample in."""
    identity: str | None = None
    """Samples of one identity, such as their file's checksum, count as one in any dataset."""
    length: int = 1
    """Its number of tokens, if tasks may cut it into rows."""
    label: int | None = None
    """Its place in `info["classes"]`, if that is not its field `label`."""
    content: int | None = None
    """The `content_hash` by which copies are found; by default without `label` and `source`."""
    origin: Origin | None = None
    """By default the file in its field `source`, or else its place among the items."""
    record: Mapping[str, Any] | None = None
    """The whole record, in which `split.group_by` and `split.order_by` look. It is not stored."""


@dataclass(frozen=True)
class Rejected:
    file: str
    reason: str
    cause: str = field(default="", compare=False)
    """Rejections with one cause are reported together; by default those with one reason."""
    fails: bool = True
    """False for what is plainly no sample, such as a blank document. It never fails the dataset."""

    @classmethod
    def of(cls, file: str, error: Exception, reason: str | None = None) -> "Rejected":
        """Errors of one type from one `raise` statement have one cause, whatever they quote."""
        raised_at = [(f.f_code.co_filename, line) for f, line in walk_tb(error.__traceback__)][-1:]
        column = error.column if isinstance(error, BadCell) else None
        cause = repr((type(error).__name__, raised_at, column))
        return cls(file, reason or str(error), cause, not isinstance(error, Blank))

    def as_record(self) -> Record:
        return {"file": self.file, "reason": self.reason}


class Blank(BadFile):
    """A document without any text, as corpora have them."""


class BadCell(BadFile):
    """A fault in one column or field. Each column counts as a cause of its own."""

    def __init__(self, reason: str, column: str = "") -> None:
        super().__init__(reason)
        self.column = column


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a file, by field, which is far faster to store than an `Item` each."""

    fields: dict[str, Any]
    """For each field an array with a row for each sample, or a list of values that JSON has.

    `label` is one of the lists, and its values are of one type.
    """
    split: str | None
    contents: list[int]
    """Each sample's `Item.content`."""
    file: str
    first_row: int
    records: dict[str, list[str]]
    """By column, what `Item.record` would hold."""
    cells: list[dict[str, str]]
    """Each sample's `Origin.cells`, or an empty list."""
    rejected: dict[int, Rejected]
    """By place. The other values of these rows mean nothing."""

    def item(self, place: int) -> Item:
        return Item(
            {name: values[place] for name, values in self.fields.items()},
            self.split,
            content=self.contents[place],
            origin=Origin(
                self.file, self.first_row + place, self.cells[place] if self.cells else {}
            ),
            record={name: values[place] for name, values in self.records.items()},
        )


@dataclass
class Source:
    items: Iterable[Item | Rejected | Batch]
    count: int | None = None
    info: dict[str, Any] = field(default_factory=dict)
    """What tasks need to know about the data. It is complete once `items` is exhausted."""
    files_read: Collection[str] | None = None
    """The names of the files that were used. The others are reported as passed over."""


class Reader(ABC):
    """Write `open_files`; the rest has defaults."""

    samples_shown = 4
    """How many samples `preview` gets."""
    unpacks_archives = True
    """Whether a source that is one archive stands for the files inside it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        """The dataset's settings."""
        self.texts = TextOpener(dataset.encoding, dataset.limits.unpacked_bytes)
        """Open text files through this: it unpacks them, and knows their encoding."""
        self.cores = 1
        self.scratch: Path | None = None
        """A folder for temporary files, beside the shards."""
        self.warnings: list[str] = []
        """Sentences to print after sharding, and to show in the report."""
        self.facts: dict[str, Any] = {}
        """More for `dataset.json`. Unlike `info`, it does not enter the fingerprint."""
        self.trained_on: Record | None = None
        """When reading new files for a finished run: the `dataset.json` of that run."""
        self.needs_labels = True
        """False when reading files to predict for. Any label will then do."""
        self.part = Part()
        """What to read of the source, if the dataset `is_read_in_parts`."""
        self.seen: dict[str, Counter[str]] = defaultdict(Counter)
        """Counts by topic, to make `info` and findings from. Those of parts are added up."""
        self.must_read_again: Callable[[set[str]], bool] | None = None
        """Given the origins of the training samples, whether held-out ones have shaped them."""
        self.training: set[str] | None = None
        """Those origins, in the second reading."""

    def map(self, function: Callable[[T], R], inputs: Iterable[T], batch: int = 8) -> Iterator[R]:
        """Like the built-in `map`, on all cores. What `function` changes in place is lost."""
        batches = workers.in_order(
            lambda some: list(map(function, some)), inputs, batch, self.cores
        )
        return chain.from_iterable(batches)

    @abstractmethod
    def open_files(self, files: dict[str, Path]) -> Source:
        """Read the source's files, which are given by their names below it."""

    def open_bundled(self) -> Source:
        """Read a `Bundled` source. Only a kind that lists one in `built_in` needs this."""
        raise NotImplementedError

    def read_shard(self, name: str, archive: CompressedTar) -> Iterator[Item | Rejected]:
        """Read an existing shard. Only a kind that can be `is_read_in_place` needs this."""
        raise NotImplementedError

    def fit_to_training(self, train: Iterable[Sample]) -> Callable[[Sample], Sample] | None:
        """Return a transform of every sample that depends on the training split, if any."""
        return None

    def fitted_before(self, info: dict[str, Any]) -> Callable[[Sample], Sample] | None:
        """Return the transform that `fit_to_training` made for a finished run, from its `info`."""
        if type(self).fit_to_training is not Reader.fit_to_training:
            raise DataError(
                f"{self.dataset.kind}: fits a transform to the training split, which cannot be "
                "repeated on new files. Keep what it fits in describe_training, and give the "
                "reader a method fitted_before."
            )
        return None

    def warnings_of_fit(self) -> list[str]:
        """Return warnings that only came up while that transform was applied."""
        return []

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        """Return more `info` for tasks, such as statistics, from the training split alone."""
        return {}

    def fingerprinted(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return `info` as it enters the fingerprint, without differences that mean nothing."""
        return info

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


def by_content(fields: Sample, split: str | None, source: str | None = None) -> Item:
    """Return an item that falls in the same split as all others with the same fields."""
    content = content_hash(fields)
    named = fields if source is None or "source" in fields else fields | {"source": source}
    is_of_inputs = list(fields) == list(inputs_of(fields))  # Then it need not be hashed again.
    return Item(named, split, f"{content:016x}", content=content if is_of_inputs else None)


def reader_of(dataset: DatasetKind) -> Reader:
    return load_reference(dataset.reader_reference)(dataset)


def check_size(path: Path, largest: int) -> None:
    size = path.stat().st_size
    if size == 0:
        raise BadFile("the file is empty")
    if size > largest:
        raise BadFile(f"has {size:,} bytes; if that is right, raise limits.member_mb")


def or_rejected(name: str, make: Callable[[], T]) -> T | Rejected:
    try:
        return make()
    except BadFile as error:
        return Rejected.of(name, error)
    except Exception as error:  # Parsers raise anything on bad input; each is reported by name.
        return Rejected.of(name, error, f"cannot be read ({describe(error)})")


def one_sample_each(
    reader: Reader,
    files: dict[str, Path],
    read: Callable[[str, Path], Sample],
    listed_splits: Mapping[str, str | None] = MappingProxyType({}),
) -> Iterator[Item | Rejected]:
    """Turn every file into a sample or a rejection, never into nothing."""
    named_splits = NamedSplits(files)

    def item(name: str) -> Item:
        path = files[name]
        check_size(path, reader.dataset.limits.member_bytes)
        split = listed_splits.get(name) or named_splits.of(name)
        return Item(read(name, path) | {"source": name}, split, sha256_of(path))

    return reader.map(lambda name: or_rejected(name, lambda: item(name)), files)
