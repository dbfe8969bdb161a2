"""Images in fixed-size records: IDX, as MNIST comes, and CIFAR-10's binary batches."""

import gzip
import itertools
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from everyrank.data.shards.limits import Limits
from everyrank.data.sources.base import Item, Origin, Rejected, Source
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.images.settings import Images
from everyrank.data.sources.named_splits import NamedSplits, split_mentioned, without_split_words
from everyrank.utils.errors import BadFile, DataError, describe
from everyrank.utils.text import TextOpener

_IDX = re.compile(r"(.*)(images|labels)(.*?)[-._]idx(\d[-._]ubyte)?(\.gz)?", re.IGNORECASE)
_CIFAR = re.compile(r"(data_batch_\d+|test_batch)\.bin", re.IGNORECASE)
_SPLIT_WORDS = {"t10k": "test", "data_batch": "train"}
_USUAL_NAMES = re.compile("|".join(_SPLIT_WORDS), re.IGNORECASE)
_PARTS = re.compile(r"(?<![a-z\d])(part|batch|set|data)?\d*(?![a-z\d])|[-_. /]")
_CIFAR_RECORD = 1 + 3 * 32 * 32
_DAMAGE = (OSError, EOFError, zlib.error, struct.error)
Labelled = Iterator[tuple[np.ndarray, int]]


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")


def _idx_shape(path: Path, dimensions: tuple[int, ...], limits: Limits) -> tuple[int, ...]:
    """Read the whole file, so that a damaged one is refused before it has given any sample."""
    with _open(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08" or magic[3] not in dimensions:
            raise BadFile(f"{path.name} does not start as an IDX file of unsigned bytes does")
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        expected, size = math.prod(shape), 0
        too_large = expected > limits.unpacked_bytes(path.stat().st_size)
        if too_large or math.prod(shape[1:]) > limits.member_bytes:
            raise BadFile(f"{path.name} declares {expected:,} bytes, past the dataset's limits")
        while size <= expected and (chunk := file.read(1 << 20)):
            size += len(chunk)
    if size != expected or not all(shape):
        fault = "is cut short" if size < expected else "has the wrong length"
        raise BadFile(f"{path.name} {fault}: its header declares {expected:,} bytes of data")
    return shape


def _idx_images(path: Path, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    with _open(path) as pixels:
        pixels.read(4 + 4 * len(shape))
        for _ in range(shape[0]):
            image = np.frombuffer(pixels.read(math.prod(shape[1:])), np.uint8)
            yield image.reshape(shape[1], shape[2], -1)


def _idx_records(images: Path, labels: Path, shape: tuple[int, ...]) -> Labelled:
    with _open(labels) as classes:
        classes.read(8)
        for image in _idx_images(images, shape):
            yield image, classes.read(1)[0]


def _cifar_records(path: Path) -> Labelled:
    with path.open("rb") as file:
        while record := file.read(_CIFAR_RECORD):
            planes = np.frombuffer(record, np.uint8, offset=1).reshape(3, 32, 32)
            yield planes.transpose(1, 2, 0), record[0]


def _open_idx(
    pair: dict[str, Path], limits: Limits, labelled: bool
) -> tuple[tuple[int, ...], Labelled]:
    for role in ("images", "labels") if labelled else ("images",):
        if role not in pair:
            raise BadFile(f"its {role} file is missing")
    shape = _idx_shape(pair["images"], (3, 4), limits)
    if not labelled:
        return shape, zip(_idx_images(pair["images"], shape), itertools.repeat(0))
    if (labels := _idx_shape(pair["labels"], (1,), limits)[0]) != shape[0]:
        raise BadFile(f"has {shape[0]:,} images, and {pair['labels'].name} has {labels:,} labels")
    return shape, _idx_records(pair["images"], pair["labels"], shape)


def _open_cifar(path: Path) -> tuple[tuple[int, ...], Labelled]:
    count, rest = divmod(path.stat().st_size, _CIFAR_RECORD)
    if rest or not count:
        raise BadFile(f"is cut short: its size is not a multiple of {_CIFAR_RECORD} bytes")
    return (count, 32, 32, 3), _cifar_records(path)


def _own_split(name: str, folders: NamedSplits) -> str | None:
    file = _USUAL_NAMES.sub(lambda word: _SPLIT_WORDS[word[0].lower()], name.rpartition("/")[2])
    return split_mentioned(file) or folders.of(name)


def _refuse_several_datasets(dataset: Images, names: list[str]) -> None:
    """Their labels each count from 0, so unlike classes would share a number."""
    by_dataset: dict[str, str] = {}
    for name in names:
        match = _IDX.fullmatch(name)
        stem = match[1] + match[3] if match else name.rpartition("/")[0]
        stem = without_split_words(_USUAL_NAMES.sub("train", stem))
        by_dataset.setdefault(_PARTS.sub("", stem), name)
    if len(by_dataset) > 1:
        raise DataError(
            f"{dataset.source}: holds {len(by_dataset)} different data sets, whose labels would be "
            f"mixed up: {abridged(by_dataset.values(), 6)}. Put each in a folder of its own, and "
            "name one of those as the source."
        )


def open_records(
    dataset: Images, files: dict[str, Path], texts: TextOpener, labelled: bool = True
) -> Source | None:
    """Return the source if the files are IDX or CIFAR-10."""
    groups: dict[str, dict[str, Path]] = {}
    names = {path: name for name, path in files.items()}
    for name, path in files.items():
        if match := _IDX.fullmatch(name):
            # torchvision keeps each file both plain and gzipped; that is one file, not two.
            groups.setdefault(match[1] + match[3], {}).setdefault(match[2].lower(), path)
        elif _CIFAR.fullmatch(path.name):
            groups[name] = {"cifar": path}
    if not groups:
        return None
    _refuse_several_datasets(dataset, [names[next(iter(g.values()))] for g in groups.values()])
    rejected, parts, size, folders = [], [], None, NamedSplits(files)
    for group in groups.values():
        name = names[group.get("images") or next(iter(group.values()))]
        try:
            cifar = group.get("cifar")
            limits = dataset.limits
            shape, records = _open_cifar(cifar) if cifar else _open_idx(group, limits, labelled)
            if shape[1:] != (size := size or shape[1:]):
                raise BadFile(f"its images are {shape[1:]}, and the others' are {size}")
            parts.append((_own_split(name, folders), shape[0], records, name))
        except BadFile as error:
            rejected.append(Rejected.of(name, error))
        except _DAMAGE as error:
            rejected.append(
                Rejected.of(name, error, f"it or its labels cannot be read ({describe(error)})")
            )
    meta = [path for path in files.values() if path.name == "batches.meta.txt"]
    classes = texts.read(meta[0]).split() if meta else []

    def items() -> Iterator[Item | Rejected]:
        yield from rejected
        for split, _, records, name in parts:
            for row, (image, label) in enumerate(records, 1):
                classes.extend(map(str, range(len(classes), label + 1)))
                yield Item({"image": image, "label": label}, split, origin=Origin(name, row))

    read = [name for name in files if _IDX.fullmatch(name) or name in groups]
    read += [names[path] for path in meta]
    count = len(rejected) + sum(part[1] for part in parts)
    return Source(items(), count, {"classes": classes}, read)
