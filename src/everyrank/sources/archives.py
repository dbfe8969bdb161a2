"""Unpacks a zip or tar archive, within limits and never outside its folder."""

import bz2
import gzip
import io
import lzma
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from everyrank.errors import DataError, ShardError, describe
from everyrank.shards import tar
from everyrank.shards.limits import Limits
from everyrank.shards.zstd import CompressedTar

_TAR_OPENERS: dict[str, Any] = {
    ".tar": open,
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
_DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
Entry = tuple[str, IO[bytes] | None]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", ".tar.zst", *_TAR_OPENERS))


def _zip_entries(path: Path, limits: Limits) -> Iterator[Entry]:
    with zipfile.ZipFile(path) as archive:
        # `zipfile` reads no more than a member declares, so the declared sizes can be trusted.
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        if large := [e.filename for e in entries if e.file_size > limits.member_bytes]:
            raise ShardError(f"its member {large[0]} is over the dataset's limits.member_mb")
        if sum(e.file_size for e in entries) > limits.unpacked_bytes(path.stat().st_size):
            raise ShardError("unpacks to more than the dataset's limits.expansion allows")
        for entry in entries:
            with archive.open(entry) as content:
                is_link = stat.S_ISLNK(entry.external_attr >> 16)
                yield entry.filename.replace("\\", "/"), None if is_link else content


def _tar_members(path: Path, limits: Limits) -> Iterator[tar.Member]:
    for suffix, opener in _TAR_OPENERS.items():
        if path.name.lower().endswith(suffix):
            with opener(path, "rb") as stream:
                total = limits.unpacked_bytes(path.stat().st_size)
                yield from tar.members(stream, limits.member_bytes, total)
            return
    yield from CompressedTar(path, limits)


def _entries(path: Path, limits: Limits) -> Iterator[Entry]:
    if path.suffix.lower() == ".zip":
        yield from _zip_entries(path, limits)
    else:
        for name, data in _tar_members(path, limits):
            yield name, None if data is None else io.BytesIO(data)


def unpack(path: Path, folder: Path, limits: Limits) -> None:
    try:
        for name, content in _entries(path, limits):
            relative = PurePosixPath(name)
            if relative.is_absolute() or ".." in relative.parts:
                raise ShardError(f"its member {name} points outside the archive")
            if content is None:
                raise ShardError(f"its member {name} is a link or a special file")
            target = folder / relative
            if target.exists():
                raise ShardError(f"holds {name} twice")
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
    except (ShardError, *_DAMAGE) as error:
        cause = (
            error if isinstance(error, ShardError) else f"cannot be unpacked ({describe(error)})"
        )
        raise DataError(
            f"{path}: {cause}. Replace the archive, or unpack it yourself and name the folder."
        ) from error
