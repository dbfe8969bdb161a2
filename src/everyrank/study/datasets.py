"""The schema of a dataset."""

import math
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, model_validator

from everyrank.study.catalogue import CATALOGUE, Bundled, Download
from everyrank.study.fields import Count, Positive, Settings, Share, Whole, expand_path

SPLITS = ("train", "validation", "test")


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

    @property
    def shares(self) -> dict[str, float]:
        train, test = self.train, self.test
        if test is None:
            test = 0.2 if train is None else max(0.0, round(1 - train - self.validation, 12))
        if train is None:
            train = round(1 - test - self.validation, 12)
        return {"train": train, "validation": self.validation, "test": test}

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


class Limits(Settings):
    """Bounds on what a compressed file may unpack to."""

    member_mb: Positive = 2048
    """The largest single file or archive member, in MiB."""
    expansion: Positive = 1000
    """How many times its own size an archive may unpack to, beyond one largest member."""

    @property
    def member_bytes(self) -> int:
        return int(self.member_mb * 2**20)

    def unpacked_bytes(self, archive_bytes: int) -> int:
        return self.member_bytes + int(self.expansion * archive_bytes)


class Dataset(Settings):
    """Keys of every dataset."""

    kind: str
    """`images`, `midi`, `meshes`, `table` or `prompts`."""
    source: Annotated[str, Field(min_length=1)]
    """A built-in name, a folder, a file, an archive or a URL."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    """The checksum that a URL's file must have."""
    mirrors: tuple[str, ...] = ()
    """Addresses of folders that hold a download's files, tried before the usual ones."""
    split: Split = Split()
    """How the samples are divided."""
    on_bad_file: Literal["fail", "skip"] = "fail"
    """`skip` leaves unreadable files out and lists them in the `rejected` table."""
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

    @property
    def is_url(self) -> bool:
        return self.source.lower().startswith(("http://", "https://"))

    @property
    def origin(self) -> Bundled | Download | Path:
        """Where the data comes from. A built-in name wins over a folder; write `./mnist`."""
        if self.is_url:
            name = PurePosixPath(unquote(urlsplit(self.source).path)).name.lstrip(".") or "data"
            return Download(self.kind, "see its source", (), {name: str(self.sha256).lower()})
        return CATALOGUE.get(self.source) or expand_path(self.source)

    @model_validator(mode="after")
    def _checksum_goes_with_url(self) -> Self:
        if self.is_url and self.sha256 is None:
            raise ValueError("a URL needs its checksum; add sha256: (sha256sum prints it)")
        if self.sha256 is not None and not self.is_url:
            raise ValueError("sha256 goes with a URL; remove it")
        return self


class Images(Dataset):
    """`kind: images`: IDX files, CIFAR-10 batches, or pictures in one folder a class."""

    image_size: Count | tuple[Count, Count] | None = None
    """A side, or [height, width], for pictures; by default their median size, up to 224."""
    channels: Literal[1, 3] | None = None
    """For pictures; by default 1 if all are grey, else 3."""


class Midi(Dataset):
    """`kind: midi`: MIDI and MusicXML files."""

    sustain_pedal: bool = True
    """Lengthen notes for as long as the pedal holds them."""


class Meshes(Dataset):
    """`kind: meshes`: mesh files, or existing shards of pickled meshes."""

    repack: bool = False
    """Convert existing shards to everyrank's format, which training needs."""


class Table(Dataset):
    """`kind: table`: CSV files of numbers."""

    label: str = "label"
    """The column to predict."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out, such as an id."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for files whose numbers can be read both ways."""


class Prompts(Dataset):
    """`kind: prompts`: JSON Lines of questions and answers."""

    question: str = "question"
    """The field that holds the question."""
    answer: str = "answer"
    """The field that holds the reference answer."""


KINDS: dict[str, type[Dataset]] = {
    "images": Images,
    "midi": Midi,
    "meshes": Meshes,
    "table": Table,
    "prompts": Prompts,
}
