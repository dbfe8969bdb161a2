"""Checksums, atomic writes and versioned JSON records."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from everyrank.utils.errors import DataError, Unreadable

Record = dict[str, Any]

# Raise a number only together with a migration where the record is read, and a test of it.
FORMAT_VERSIONS = {
    "admission": 1,
    "audit": 1,
    "bundle": 1,
    "checkpoint": 3,
    "current": 1,
    "dataset": 2,
    "existing-shards": 1,
    "follow-up": 1,
    "kept": 2,
    "loop": 1,
    "manifest": 1,
    "part": 1,
    "pins": 1,
    "plan": 1,
    "progress": 1,
    "rank": 1,
    "rendezvous": 1,
    "result": 1,
    "steps": 1,
    "tokens": 1,
    "tokens-audit": 1,
    "tokens-part": 1,
    "trace": 1,
}


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(value: object) -> str:
    """Hash anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_ready(folder: Path) -> None:
    """Flush a new folder, and give its files the umask's permissions, which safetensors ignores."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink() and path.stat().st_mode & mode != mode:
            path.chmod(path.stat().st_mode | mode)
        flush_to_disk(path)
    flush_to_disk(folder)


def write_text(path: Path, text: str) -> None:
    """Replace a file in one move, so that readers see the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder at a fixed path, clearing what a killed job left there."""
    remove_folder(path)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        remove_folder(path)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` once the block has succeeded."""
    with scratch_folder(path.with_name(f".{path.name}.partial")) as scratch:
        fresh = scratch / "new"
        fresh.mkdir()
        yield fresh
        make_ready(fresh)
        if path.exists():
            path.rename(scratch / "old")
        fresh.rename(path)
        flush_to_disk(path.parent)


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def write_record(path: Path, kind: str, record: Record) -> None:
    header = {"format": f"everyrank-{kind}", "version": FORMAT_VERSIONS[kind]}
    write_text(path, json.dumps(header | record, indent=1) + "\n")


def unreadable(path: Path, error: OSError) -> Unreadable:
    return Unreadable(
        f"{path}: cannot be read ({error.strerror}). Nothing has been deleted: run the same "
        "command again once the file can be read."
    )


def read_record(path: Path, kind: str) -> Record:
    fix = "Restore it from a copy, or delete it and run the pipeline again."
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DataError(f"{path}: {error.strerror}. Run the step that writes it.") from error
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError as error:
        raise DataError(f"{path}: damaged JSON ({error}). {fix}") from error
    if not isinstance(record, dict) or record.get("format") != f"everyrank-{kind}":
        raise DataError(f"{path}: not an everyrank {kind} record. {fix}")
    if record.get("version") not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise Unreadable(
            f"{path}: has format version {record.get('version')}, and this release reads "
            f"up to version {FORMAT_VERSIONS[kind]}. Upgrade everyrank."
        )
    return record


def record_if_any(path: Path, kind: str) -> Record | None:
    return read_record(path, kind) if path.exists() else None


def differences(before: Record, now: Record) -> list[str]:
    return [
        f"{key}: {before.get(key)} then, {now.get(key)} now"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    ]
