"""Existing shards, whose members are pickled dicts."""

import hashlib
from collections.abc import Iterator
from typing import Any

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.limits import Limits
from everyrank.data.shards.zstd import CompressedTar
from everyrank.data.sources.base import Item, Rejected
from everyrank.data.sources.listing import is_clutter
from everyrank.data.sources.meshes import unpickle
from everyrank.data.sources.meshes.validation import mesh_sample
from everyrank.utils.errors import BadFile, describe

_NOTES = (".txt", ".md", ".rst", ".json", ".yaml", ".yml", ".csv", "readme", "license", "licence")


def _caption(value: Any, largest: int) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | tuple):
        return "\n".join(_caption(entry, largest) for entry in value)
    return _caption(unpickle.as_array(value, largest).astype(str).tolist(), largest)


def mesh_of(data: bytes | None, largest: int) -> Sample:
    if data is None:
        raise BadFile("is a link or a special file; pack it again with tar -h --hard-dereference")
    content = unpickle.load(data)
    if not (isinstance(content, dict) and "vertices" in content and "faces" in content):
        raise BadFile("is not a dict with vertices and faces")
    vertices = unpickle.as_array(content["vertices"], largest)
    faces = unpickle.as_array(content["faces"], largest)
    return mesh_sample(vertices, faces, _caption(content.get("caption"), largest))


def read_shard(
    name: str,
    archive: CompressedTar,
    limits: Limits,
    split: str | None = None,
    identify: bool = False,
) -> Iterator[Item | Rejected]:
    """Yield a sample or a rejection for each member but clutter and notes."""
    largest = limits.member_bytes
    for member, data in archive:
        if member.lower().endswith(_NOTES) or any(map(is_clutter, member.split("/"))):
            continue
        source = f"{name}:{member}"
        try:
            fields = mesh_of(data, largest) | {"source": source}
        except BadFile as error:
            yield Rejected.of(source, error)
        except Exception as error:  # A damaged pickle can raise anything; it is reported by name.
            yield Rejected.of(source, error, f"is not a readable pickle ({describe(error)})")
        else:
            yield Item(fields, split, hashlib.sha256(data or b"").hexdigest() if identify else None)
