"""Groups a tar's members into samples, and decodes each by its extension."""

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.limits import Limits
from everyrank.data.shards.zstd import CompressedTar
from everyrank.data.sources import pillow
from everyrank.data.sources.listing import is_clutter
from everyrank.data.sources.records.json_file import as_json
from everyrank.data.sources.webdataset.settings import WebDataset
from everyrank.utils.errors import BadFile, ShardError, describe

Members = dict[str, bytes | None]
_TEXT = ("txt", "text", "transcript")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_REPACK = "pack it again with tar --sort=name"


def grouped(archive: CompressedTar) -> Iterator[tuple[str, Members]]:
    """Yield each key with its members. As in WebDataset, a key ends at its name's first dot."""
    current, seen = None, set[str]()
    members: Members = {}
    for name, data in archive:
        if any(map(is_clutter, name.split("/"))) or (name.startswith("__") and name.endswith("__")):
            continue
        folder, slash, file = name.rpartition("/")
        stem, _, field = file.partition(".")
        if (key := folder + slash + stem) != current:
            if current is not None:
                yield current, members
            if key in seen:
                raise ShardError(f"the members of its sample {key} are not adjacent; {_REPACK}")
            current, members = key, {}
            seen.add(key)
        if field.lower() in members:
            raise ShardError(f"holds {name} twice; give each sample a key of its own")
        members[field.lower()] = data
    if current is not None:
        yield current, members


def _array(data: bytes) -> np.ndarray:
    array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _arrays(data: bytes, limits: Limits) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        entries = arrays.zip.infolist()
        if sum(entry.file_size for entry in entries) > limits.member_bytes:
            raise BadFile("unpacks to more than the dataset's limits.member_mb")
        return {e.filename.removesuffix(".npy"): _array(arrays.zip.read(e)) for e in entries}


def _decoded(extension: str, data: bytes, dataset: WebDataset) -> Any:
    if extension in _TEXT:
        return data.decode(dataset.encoding or "utf-8-sig")
    if extension in _INTEGERS:
        return int(data)
    if extension in ("json", "jsn"):
        return as_json(json.loads(data))
    if extension == "npy":
        return _array(data)
    if extension == "npz":
        return _arrays(data, dataset.limits)
    if f".{extension}" in pillow.suffixes():
        with pillow.open_image(io.BytesIO(data), dataset.limits) as image:
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                return data  # An array would hold only the first frame.
            pixels = np.asarray(image)
            return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    return data  # Pickles too: they are never loaded.


def sample_of(members: Members, dataset: WebDataset) -> Sample:
    sample, kept = {}, {field.lower().lstrip(".") for field in dataset.keep_bytes}
    for field, data in sorted(members.items()):
        if not field:
            raise BadFile("has no extension, which would name its field")
        if data is None:
            raise BadFile("has a link or a special file; pack it with tar -h --hard-dereference")
        try:
            extension = field.rpartition(".")[2]
            sample[field] = data if field in kept else _decoded(extension, data, dataset)
        except Exception as error:  # Decoders raise anything on bad input.
            cause = error if isinstance(error, BadFile) else describe(error)
            raise BadFile(
                f"its field '{field}' cannot be decoded ({cause}); keep_bytes: stores it as it is"
            ) from error
    return sample
