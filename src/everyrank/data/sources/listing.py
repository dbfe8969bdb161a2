"""Finds a source's files, in an order that no file system changes."""

import os
import re
import unicodedata
from pathlib import Path

from everyrank.utils.errors import DataError

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}
_SHARD = re.compile(r"shard_.*\.tar\.zst", re.IGNORECASE)


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or one that operating systems leave behind."""
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in _CLUTTER


def source_files(root: Path) -> dict[str, Path]:
    """Return the files below `root` by relative name, following links."""
    if not root.is_dir():
        return {root.name: root}
    found: dict[str, Path] = {}

    def visit(folder: Path, prefix: str, ancestors: frozenset[Path]) -> None:
        if (real := folder.resolve()) in ancestors:
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise DataError(f"{folder}: {error.strerror}. Make the folder readable.") from error
        for entry in entries:
            if is_clutter(entry.name):
                continue
            name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
            # macOS stores accents decomposed; the same name must give the same sample.
            if (composed := unicodedata.normalize("NFC", name)) not in found:
                name = composed
            if entry.is_dir():
                visit(Path(entry.path), name + "/", ancestors | {real})
            elif name in found:
                raise DataError(f"{entry.path}: has the same name as {found[name]}. Rename one.")
            else:
                found[name] = Path(entry.path)

    visit(root, "", frozenset())
    return dict(sorted(found.items()))


def with_suffix(files: dict[str, Path], *suffixes: str) -> dict[str, Path]:
    return {name: path for name, path in files.items() if name.lower().endswith(suffixes)}


def only_shards(files: dict[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if _SHARD.fullmatch(path.name)}


def existing_shards(origin: object) -> dict[str, Path]:
    return only_shards(source_files(origin)) if isinstance(origin, Path) else {}
