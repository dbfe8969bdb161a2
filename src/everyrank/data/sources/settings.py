"""The keys that all datasets share, and what the pipeline asks of a kind before it reads it."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from everyrank.data.shards.limits import Limits
from everyrank.data.sources.split_settings import Split
from everyrank.utils import addresses
from everyrank.utils.findings import Allow
from everyrank.utils.marks import NotInKey
from everyrank.utils.settings import Count, Positive, Settings, Whole, expand_path
from everyrank.utils.user_code import beside

_ANY_SCALAR = Field(json_schema_extra={"type": ["string", "number", "boolean"]})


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
    results_version: ClassVar[int] = 1
    """Raise it when the same source and settings give other samples, to have them sharded anew."""

    kind: str
    """One of the kinds below, or your own Dataset or kind as `file.py:ClassName`."""
    source: Annotated[str, Field(min_length=1)]
    """A built-in name, a folder, a file, an archive, a URL, or an address such as `s3://...`."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    """The checksum that a URL's file must have."""
    mirrors: Annotated[tuple[str, ...], NotInKey()] = ()
    """Addresses of folders that hold a download's files, tried before the usual ones."""
    encoding: str | None = None
    """Of its text files, such as `cp1252`; by default UTF-8. A byte-order mark overrules it."""
    quotes: Literal["auto", "always", "never"] = "auto"
    """In CSV files. `never`: `"` is an ordinary character. `always`: a cell may look like rows."""
    sheet: str | None = None
    """The sheet to read of a workbook in which several fit."""
    read_compressed: Annotated[bool, NotInKey()] = True
    """Has no effect: compressed files are always read."""
    split: Split = Split()
    """How the samples are divided."""
    on_bad_file: Literal["fail", "skip"] = "fail"
    """`skip` leaves unreadable files out and lists them in the `rejected` table."""
    trust_labels: bool = False
    """Let a classifier train although the classes look wrong, as in open-set testing."""
    positive: Annotated[str, BeforeValidator(str), _ANY_SCALAR] | None = None
    """Of two classes, the one that F1 is about; by default 1, true or yes, or else the rarer."""
    allow: Allow = ()
    """Codes of findings to overrule, where they are guesses."""
    expect_samples: Count | None = None
    """Fail unless the dataset has exactly this many samples."""
    shard_samples: Count = 10_000
    """The most samples in a shard."""
    shard_mb: Positive = 256
    """A shard ends once it has reached this size, in MiB."""
    limits: Limits = Limits()
    """Bounds on unpacking."""
    audit: Annotated[Audit, NotInKey()] = Audit()
    """The size of the audit job."""
    jobs: Annotated[Count | Literal["auto"], NotInKey()] = "auto"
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
            b"a".decode(name or "utf-8", "ignore")  # It refuses codecs such as base64.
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
