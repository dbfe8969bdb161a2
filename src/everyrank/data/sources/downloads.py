"""Fetches a dataset's files, from the web or from a store, into a cache that all studies share."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
import urllib3
from filelock import FileLock
from platformdirs import user_cache_path

from everyrank.data.sources import stores
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.listing import source_files
from everyrank.data.sources.settings import DatasetKind, Download, Store
from everyrank.utils.addresses import STARS, reveal, without_secrets
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.findings.reading import UNVERSIONED_OBJECTS
from everyrank.utils.progress import Progress, echo
from everyrank.utils.storage import digest_of, flush_to_disk, sha256_of

PAUSES_S = (1.0, 2.0)
"""Before each further attempt, unless the server asks for another pause."""
LONGEST_PAUSE_S = 300
RANGE_BYTES = 1 << 24
_TIMEOUTS_S = (10, 60)
_BUSY = (408, 429, 500, 502, 503, 504)
_THREADS, _QUEUED = 8, 4096
ReadFrom = Callable[[int], Iterator[bytes]]
"""Yields a remote file's bytes from an offset on."""


class _Failed(Exception):
    def __init__(self, reason: str, is_final: bool = False, pause: float | None = None) -> None:
        super().__init__(reason)
        self.is_final, self.pause = is_final, pause


def cache_folder(dataset: DatasetKind) -> Path:
    root = Path(os.environ.get("EVERYRANK_CACHE") or user_cache_path("everyrank")).expanduser()
    if isinstance(dataset.origin, Store):
        return root / "downloads" / f"store-{digest_of(dataset.source)[:16]}"
    name = str(dataset.sha256).lower()[:16] if dataset.is_url else dataset.source
    return root / "downloads" / name


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _transfer(read: ReadFrom, begun: Path, path: Path, sha256: str | None = None) -> None:
    """Complete `begun` and move it to `path`, or raise `_Failed`. Progress earns new attempts."""
    pauses = iter(PAUSES_S)
    while True:
        had = _size(begun)
        try:
            with begun.open("ab") as file:
                file.writelines(read(had))
            if sha256 and sha256 != (found := sha256_of(begun)):
                begun.unlink()
                raise _Failed(f"the file has sha256 {found}, not {sha256}")
            break
        except _Failed as error:
            failure = error
        except Exception as error:  # Each store's library has errors of its own.
            is_final = isinstance(error, FileNotFoundError | PermissionError)
            failure = _Failed(stores.reason(error), is_final)
        if _size(begun) > had and had:
            pauses = iter(PAUSES_S)
        if failure.is_final or (pause := next(pauses, None)) is None:
            raise failure
        time.sleep(pause if failure.pause is None else failure.pause)
    flush_to_disk(begun)
    path.parent.mkdir(parents=True, exist_ok=True)
    begun.replace(path)


def _from_url(session: requests.Session, url: str, name: str, start: int) -> Iterator[bytes]:
    if STARS in url:
        raise _Failed("records leave out its credentials; name the address in full", True)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUTS_S) as response:
        status = response.status_code
        if status == requests.codes.range_not_satisfiable:
            return  # Nothing follows what is here; the checksum decides whether it is whole.
        if not response.ok:
            pause = urllib3.Retry(retry_after_max=LONGEST_PAUSE_S).get_retry_after(response.raw)
            raise _Failed(f"{status} {response.reason}", status not in _BUSY, pause)
        at = start if status == requests.codes.partial_content else 0
        length = response.headers.get("Content-Length", "")
        progress = Progress(name, at + int(length) if length.isdigit() else None, "B", done=at)
        # Raw bytes: servers label .gz files as gzip-encoded, and the checksum is of the file.
        for data in response.raw.stream(1 << 16, decode_content=False):
            yield data[max(0, start - at) :]
            at += len(data)
            progress.advance(len(data))


def _from_store(store: Any, key: str, size: int, progress: Progress, start: int) -> Iterator[bytes]:
    # The others, such as hf://, open a file for each range, which would read ahead for nothing.
    options = {} if store.async_impl else {"cache_type": "none"}
    for at in range(start, size, RANGE_BYTES):
        end = min(at + RANGE_BYTES, size)
        if len(data := store.cat_file(key, start=at, end=end, **options)) != end - at:
            raise _Failed(f"{len(data):,} bytes came in place of {end - at:,}")
        yield data
        progress.advance(len(data))


def _download(dataset: DatasetKind, download: Download, folder: Path) -> None:
    echo(f"{dataset.source}: licence: {download.licence}")
    bases = [*(reveal(mirror, dataset.sha256) for mirror in dataset.mirrors), *download.mirrors]
    with requests.Session() as session:
        for name, sha256 in download.files.items():
            if (path := folder / name).exists() and sha256 in (None, sha256_of(path)):
                continue
            urls = [f"{base.rstrip('/')}/{quote(name)}" for base in bases]
            urls += [reveal(dataset.source, dataset.sha256)] if dataset.is_url else []
            begun, faults = folder / f".{digest_of(name)[:16]}.partial", []
            for url in urls:
                try:
                    _transfer(partial(_from_url, session, url, path.name), begun, path, sha256)
                    break
                except _Failed as failure:
                    faults.append(f"{without_secrets(url)}: {failure}")
            else:
                lacking = [n for n in download.files if n != name and not (folder / n).exists()]
                raise DataError(
                    f"{path.name} could not be downloaded:{bullets(faults)}\n"
                    f"Without a network, fetch it on another machine and put it at {path}"
                    + f"\nThese belong in {folder} too: {abridged(lacking, 4)}"
                    * bool(lacking)
                )
    if download.sha256_of_all:
        joined = "".join(sha256_of(folder / name) for name in download.files)
        if hashlib.sha256(joined.encode()).hexdigest() != download.sha256_of_all:
            raise DataError(
                f"{folder}: the files do not have the checksum of {dataset.source}. "
                "Delete the folder to fetch them again."
            )


def _signature(path: Path) -> str:
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}" if path.is_file() else "absent"


def _remove_others(folder: Path, receipts: dict[str, Path]) -> None:
    wanted = {*receipts.values(), *(path.with_suffix(".partial") for path in receipts.values())}
    wanted |= {folder / ".lock", folder / ".receipts", *(folder / name for name in receipts)}
    for path in sorted(set(folder.rglob("*")) - wanted, reverse=True):
        if not path.is_dir():
            path.unlink()
        elif not any(path.iterdir()):
            path.rmdir()


def _copy_store(address: str, folder: Path) -> None:
    """Fetch the objects that differ. Each copy has a receipt, named for the object's version."""
    prefix, objects = stores.listing(address)
    if unknown := [name for name, (_, version) in objects.items() if version is None]:
        UNVERSIONED_OBJECTS.report(
            f"{address}: the store gives no checksum or time for {abridged(unknown)}, so only a "
            f"change of size is noticed. After another change, delete {folder}"
        )
    (folder / ".receipts").mkdir(exist_ok=True)
    receipts = {n: folder / ".receipts" / digest_of([n, objects[n]])[:32] for n in objects}
    _remove_others(folder, receipts)
    lacking = [
        name
        for name, receipt in receipts.items()
        if not receipt.exists() or receipt.read_text() != _signature(folder / name)
    ]
    if not lacking:
        return
    size = sum(objects[n][0] - _size(receipts[n].with_suffix(".partial")) for n in lacking)
    if size > (free := shutil.disk_usage(folder).free):
        raise DataError(
            f"{address}: {size / 2**30:,.1f} GiB are to be fetched, and {folder} has room for "
            f"{free / 2**30:,.1f}. Set EVERYRANK_CACHE to a folder on a larger disk."
        )
    echo(f"{address}: fetching {len(lacking):,} of {len(objects):,} objects")
    store, progress = stores.open_store(address)[0], Progress("download", size, "B")

    def copy(name: str) -> None:
        read = partial(_from_store, store, prefix + name, objects[name][0], progress)
        try:
            _transfer(read, receipts[name].with_suffix(".partial"), folder / name)
        except _Failed as failure:
            raise DataError(
                f"{address}: {name} could not be downloaded ({failure}). Check that it is still "
                "there and readable, and run the same command again: what has arrived is kept."
            ) from None
        receipts[name].write_text(_signature(folder / name))

    # A store with one connection, as FTP has, takes one request at a time.
    with ThreadPoolExecutor(_THREADS if store.async_impl else 1) as pool:
        for first in range(0, len(lacking), _QUEUED):
            list(pool.map(copy, lacking[first : first + _QUEUED]))
    now = stores.list_store(address).objects
    if changed := [name for name in lacking if now.get(name) != objects[name]]:
        for name in changed:  # It may be half of one version and half of the next.
            receipts[name].unlink()
        raise DataError(
            f"{address}: {abridged(changed)} changed during the download. Run the same command "
            "again once nothing writes there."
        )


def fetch(dataset: DatasetKind) -> Path:
    """Return the folder of a download's verified files, fetching those that are not there."""
    if not isinstance(origin := dataset.origin, Download | Store):
        raise DataError(f"{dataset.source}: is not a download, so there is nothing to fetch.")
    folder = cache_folder(dataset)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if isinstance(origin, Store):
            _copy_store(origin.address, folder)
        else:
            _download(dataset, origin, folder)
    return folder


def fetched_files(dataset: DatasetKind) -> dict[str, Path]:
    folder, origin = fetch(dataset), dataset.origin
    if isinstance(origin, Download):
        return {name: folder / name for name in origin.files}
    return source_files(folder)
