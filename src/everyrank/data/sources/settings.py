"""The keys that all datasets share, and what the pipeline asks of a kind before it reads it."""

import codecs
import math
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, field_validator, model_validator

from everyrank.data.shards.limits import Limits
from everyrank.utils import addresses
from everyrank.utils.corrections import Correction
from everyrank.utils.settings import Count, Positive, Settings, Share, Whole, expand_path
from everyrank.utils.user_code import beside


@dataclass(frozen=True)
class Bundled:
    """Data that is generated, or that comes inside an installed package."""

    package: str | None = None


@dataclass(frozen=True)
class Download:
    """Files that are fetched from the first of `mirrors` that serves them."""

    licence: str
    mirrors: tuple[str, ...]
    files: dict[str, str | None] = field(default_factory=dict)
    """Each file's path below a mirror, and its sha256 unless `sha256_of_all` covers it."""
    sha256_of_all: str | None = None
    """The sha256 of the files' hexadecimal sha256 sums, joined in order."""


@dataclass(frozen=True)
class Store:
    """The objects at an fsspec address. They are downloaded too, and may change."""

    address: str


GITHUB = "https://raw.githubusercontent.com"


SPLITS = ("train", "validation", "test")
MISSING_MARKERS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "?")
ALL = "all"
"""Stands for every sample. A dataset with folds stores them in a folder of this name."""
_OR_A_NUMBER: dict[str, Any] = {"type": ["string", "integer"]}


class Split(Settings):
    """Shares of the samples. A source's own split takes their place."""

    train: Share | None = None
    """The share for training; by default what the others leave."""
    validation: Share = 0.0
    """The share that `keep_best` chooses by."""
    test: Share | None = None
    """The held-out share; by default what the others leave, or 0.2 without `train`."""
    seed: Whole = 0
    """Decides which samples fall where."""
    keep_duplicates_together: bool = False
    """Put samples of the same content, such as repeated rows of a table, in the same split."""
    group_by: Annotated[str, Field(min_length=1, json_schema_extra=_OR_A_NUMBER)] | None = None
    """Keep each group in one split: a column, a field, `file`, `folder`, or a folder level."""
    order_by: Annotated[str, Field(min_length=1, json_schema_extra=_OR_A_NUMBER)] | None = None
    """Hold out the latest samples, by this column or field of dates or numbers."""
    date_format: str | None = None
    """How `order_by`'s dates are written, such as `%d/%m/%Y`, if they can be read in two ways."""
    stratify: bool = False
    """Give each split the same share of every class."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Cross-validate: one run for each fold. `validation` is then a share of its training part."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns or fields that the split reads."""
        return tuple(name for name in (self.group_by, self.order_by) if name)

    @property
    def shares(self) -> dict[str, float]:
        if self.folds:
            rest = 1 - 1 / self.folds
            held_out = {"validation": rest * self.validation, "test": 1 / self.folds}
            return {"train": rest * (1 - self.validation), **held_out}
        train, test = self.train, self.test
        if test is None:
            test = 0.2 if train is None else max(0.0, round(1 - train - self.validation, 12))
        if train is None:
            train = round(1 - test - self.validation, 12)
        return {"train": train, "validation": self.validation, "test": test}

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if self.folds and (self.train, self.test) != (None, None):
            raise ValueError("folds decides the shares of train and test; remove them")
        if self.date_format and not self.order_by:
            raise ValueError("date_format goes with order_by; remove it")
        for key in ("group_by", "stratify", "folds", "keep_duplicates_together"):
            if self.order_by and getattr(self, key):
                raise ValueError(f"order_by splits by time alone; remove it, or {key}")
        return self

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        total = sum(self.shares.values())
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(f"the shares add up to {total:g}; make them add up to 1")
        if self.shares["train"] <= 0:
            raise ValueError("nothing is left to train on; give train a share above 0")
        return self


class Audit(Settings):
    """How the job that counts every sample is spread out."""

    world_size: Count = 2
    """Ranks."""
    workers: Whole = 1
    """DataLoader workers for each rank."""
    batch: Count = 64
    """Samples in a batch."""


def with_secrets_hidden(given: dict[str, Any]) -> dict[str, Any]:
    """Return a dataset's keys, with stars for the credentials in its URLs."""

    def hidden(value: Any) -> Any:
        is_address = isinstance(value, str) and addresses.is_address(value)
        return addresses.hide(value, given.get("sha256")) if is_address else value

    shown = dict(given)
    if addresses.is_url(str(given.get("source"))):  # Any other address is refused if it has some.
        shown["source"] = hidden(given["source"])
    if isinstance(given.get("mirrors"), list | tuple):
        shown["mirrors"] = list(map(hidden, given["mirrors"]))
    return shown


class DatasetKind(Settings):
    """Keys of every dataset."""

    implementation: ClassVar[str] = ""
    """The kind's `Reader`. It is imported only to shard, audit and preview."""
    built_in: ClassVar[dict[str, Bundled | Download]] = {}
    """The names that `source` may give in place of a path."""
    corrections: ClassVar[tuple[Correction, ...]] = ()
    """Fixes of the reader. Shards that one of them affects are written again."""

    kind: str
    """One of the kinds below, or your own Dataset or kind as `file.py:ClassName`."""
    source: Annotated[str, Field(min_length=1)]
    """A built-in name, a folder, a file, an archive, a URL, or an address such as `s3://...`."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    """The checksum that a URL's file must have."""
    mirrors: tuple[str, ...] = ()
    """Addresses of folders that hold a download's files, tried before the usual ones."""
    encoding: str | None = None
    """Of its text files, such as `latin-1`; by default UTF-8, UTF-16, UTF-32 or Windows-1252."""
    read_compressed: bool = False
    """Read compressed text files also where there are plain ones; by default only if not."""
    split: Split = Split()
    """How the samples are divided."""
    on_bad_file: Literal["fail", "skip"] = "fail"
    """`skip` leaves unreadable files out and lists them in the `rejected` table."""
    trust_labels: bool = False
    """Let `cnn` and `mlp` train although the classes look wrong, as in open-set testing."""
    expect_samples: Count | None = None
    """Fail unless the dataset has exactly this many samples."""
    shard_samples: Count = 10_000
    """The most samples in a shard."""
    shard_mb: Positive = 256
    """A shard ends once it has reached this size, in MiB."""
    limits: Limits = Limits()
    """Bounds on unpacking."""
    audit: Audit = Audit()
    """The size of the audit job."""
    # Excluded from every dump, so that it enters no digest and no record.
    jobs: Count | Literal["auto"] = Field("auto", exclude=True)
    """Jobs that share the sharding and tokenizing of text; `auto` is one a GiB on a cluster."""

    @property
    def is_url(self) -> bool:
        return addresses.is_url(self.source)

    @property
    def origin(self) -> Bundled | Download | Store | Path:
        """Where the data comes from. A built-in name wins over a folder; write `./mnist`."""
        if self.is_url:
            name = PurePosixPath(unquote(urlsplit(self.source).path)).name.lstrip(".") or "data"
            return Download("see its source", (), {name: str(self.sha256).lower()})
        if addresses.is_address(self.source):
            return Store(self.source)
        return self.built_in.get(self.source) or expand_path(self.source)

    @property
    def reader_reference(self) -> str:
        return beside(self.kind, self.implementation)

    def existing_shards(self) -> dict[str, Path]:
        """Return the source's files if they are shards, which are too large to read to plan."""
        return {}

    @property
    def is_read_in_place(self) -> bool:
        """Whether those shards are audited where they lie, and not copied."""
        return False

    @property
    def is_read_in_parts(self) -> bool:
        """Whether its reader keeps to `Reader.part`, and gives each item an identity and a file."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _hide_secrets(cls, given: Any) -> Any:
        return with_secrets_hidden(given) if isinstance(given, dict) else given

    @field_validator("source")
    @classmethod
    def _has_no_credentials(cls, text: str) -> str:
        is_store = addresses.is_address(text) and not addresses.is_url(text)
        if is_store and addresses.has_credentials(text):
            raise ValueError(
                "the address holds a password or a query, which would reach records and logs. "
                "Take it out. S3's credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
                "or ~/.aws, and any store's in ~/.config/fsspec"
            )
        return text

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(f"'{name}' is not an encoding that Python knows") from error

    @model_validator(mode="after")
    def _checksum_goes_with_url(self) -> Self:
        if self.is_url and self.sha256 is None:
            raise ValueError("a URL needs its checksum; add sha256: (sha256sum prints it)")
        if self.sha256 is not None and not self.is_url:
            raise ValueError("sha256 goes with a URL; remove it")
        return self
