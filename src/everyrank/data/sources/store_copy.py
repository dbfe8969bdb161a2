"""Copies a store's objects into the download cache, fetching only those that differ."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from everyrank.data.sources import stores
from everyrank.data.sources.causes import abridged
from everyrank.utils.errors import DataError
from everyrank.utils.progress import Progress, echo, warn
from everyrank.utils.storage import digest_of, flush_to_disk

RANGE_BYTES = 1 << 24
_THREADS = 8
_QUEUED = 4096


class StoreCopy:
    """Beside each whole file lies a receipt, named for the version of the object that it is."""

    def __init__(self, address: str, folder: Path, pauses: list[float]) -> None:
        """`pauses` are the seconds before each further attempt at a range of bytes."""
        self._address, self._folder, self._pauses = address, folder, pauses
        self._listed = stores.listing(address)
        self._receipts = folder / ".receipts"

    def _receipt(self, name: str) -> Path:
        return self._receipts / digest_of([name, self._listed.objects[name]])[:32]

    def _signature(self, name: str) -> str:
        status = (self._folder / name).stat()
        return f"{status.st_size} {status.st_mtime_ns}"

    def _has(self, name: str) -> bool:
        receipt = self._receipt(name)
        is_there = receipt.exists() and (self._folder / name).is_file()
        return is_there and receipt.read_text() == self._signature(name)

    def _remove_others(self) -> None:
        wanted = {self._receipt(name).name for name in self._listed.objects}
        for path in self._receipts.iterdir():
            if path.stem not in wanted:
                path.unlink()
        for place, _, names in os.walk(self._folder, topdown=False):
            if (folder := Path(place)) == self._receipts:
                continue
            for path in (folder / name for name in names if not name.startswith(".")):
                if path.relative_to(self._folder).as_posix() not in self._listed.objects:
                    path.unlink()
            if not any(folder.iterdir()):
                folder.rmdir()

    def _range(self, store: Any, name: str, start: int, end: int) -> bytes:
        for pause in [0, *self._pauses]:
            time.sleep(pause)
            try:
                data = store.cat_file(self._listed.prefix + name, start=start, end=end)
            except Exception as error:  # Each store's library has errors of its own.
                fault = stores.reason(error)
                continue
            if len(data) == end - start:
                return data
            fault = f"{len(data):,} bytes came in place of {end - start:,}"
        raise DataError(
            f"{self._address}: {name} could not be downloaded ({fault}). Check that it is still "
            "there and readable, and run the same command again: what has arrived is kept."
        )

    def _fetch(self, store: Any, name: str, progress: Progress) -> None:
        size, partial = self._listed.objects[name][0], self._receipt(name).with_suffix(".partial")
        with partial.open("ab") as file:
            if have := file.tell():
                progress.advance(have)
            for start in range(have, size, RANGE_BYTES):
                end = min(start + RANGE_BYTES, size)
                progress.advance(file.write(self._range(store, name, start, end)))
        flush_to_disk(partial)
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        partial.replace(self._folder / name)
        self._receipt(name).write_text(self._signature(name))

    def _refuse_unfit(self) -> None:
        objects = self._listed.objects
        folders = {parent.as_posix() for name in objects for parent in Path(name).parents}
        if both := sorted(folders & objects.keys()):
            raise DataError(
                f"{self._address}: {abridged(both)} is an object and a folder too. Rename one."
            )
        if unknown := [name for name, (_, version) in objects.items() if version is None]:
            warn(
                f"{self._address}: the store gives no checksum or time for {abridged(unknown)}, so "
                f"only a change of size is noticed. After another change, delete {self._folder}"
            )

    def _refuse_without_room(self, size: int) -> None:
        begun = sum(path.stat().st_size for path in self._receipts.glob("*.partial"))
        if size - begun > (free := shutil.disk_usage(self._folder).free):
            raise DataError(
                f"{self._address}: {(size - begun) / 2**30:,.1f} GiB are to be fetched, and "
                f"{self._folder} has room for {free / 2**30:,.1f}. Set EVERYRANK_CACHE to a folder "
                "on a larger disk."
            )

    def _refuse_changed(self, fetched: list[str]) -> None:
        """Such a file may be half of one version and half of the next."""
        then, now = self._listed.objects, stores.list_store(self._address).objects
        if changed := [name for name in fetched if now.get(name) != then[name]]:
            for name in changed:
                self._receipt(name).unlink()
            raise DataError(
                f"{self._address}: {abridged(changed)} changed during the download. Run the same "
                "command again once nothing writes there."
            )

    def update(self) -> None:
        self._refuse_unfit()
        self._receipts.mkdir(exist_ok=True)
        self._remove_others()
        objects = self._listed.objects
        if not (lacking := [name for name in objects if not self._has(name)]):
            return
        size = sum(objects[name][0] for name in lacking)
        self._refuse_without_room(size)
        echo(f"{self._address}: fetching {len(lacking):,} of {len(objects):,} objects")
        store, _ = stores.open_store(self._address)
        progress = Progress("download", size, "B")
        # A store with one connection, as FTP has, takes one request at a time.
        with ThreadPoolExecutor(_THREADS if store.async_impl else 1) as pool:
            for first in range(0, len(lacking), _QUEUED):
                names = lacking[first : first + _QUEUED]
                list(pool.map(lambda name: self._fetch(store, name, progress), names))
        self._refuse_changed(lacking)
