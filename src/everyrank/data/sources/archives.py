"""Unpacks a zip or tar archive, within limits and never outside its folder."""

import io
import lzma
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from everyrank.data.shards.limits import Limits
from everyrank.data.shards.zstd import TAR_SUFFIXES, CompressedTar
from everyrank.utils.errors import DataError, ShardError, describe

_NAME_IS_UTF8 = 0x800
_DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
Entry = tuple[str, IO[bytes] | None]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *TAR_SUFFIXES))


def _zip_name(entry: zipfile.ZipInfo, encoding: str | None) -> str:
    """macOS and Linux write UTF-8 without saying so, and Windows writes its own code page."""
    if entry.flag_bits & _NAME_IS_UTF8 or entry.filename != entry.orig_filename:
        return entry.filename
    stored = entry.filename.encode("cp437")
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored.decode(encoding or "cp437", errors="backslashreplace")


def _zip_entries(path: Path, limits: Limits, encoding: str | None) -> Iterator[Entry]:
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
                yield _zip_name(entry, encoding).replace("\\", "/"), None if is_link else content


def _entries(path: Path, limits: Limits, encoding: str | None) -> Iterator[Entry]:
    if path.suffix.lower() == ".zip":
        yield from _zip_entries(path, limits, encoding)
    else:
        for name, data in CompressedTar(path, limits):
            yield name, None if data is None else io.BytesIO(data)


def unpack(path: Path, folder: Path, limits: Limits, encoding: str | None = None) -> None:
    try:
        for name, content in _entries(path, limits, encoding):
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
