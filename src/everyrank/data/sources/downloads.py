"""Fetches a dataset's files into a cache that all studies share."""

import hashlib
import os
from pathlib import Path
from urllib.parse import quote

import requests
import urllib3
from filelock import FileLock
from platformdirs import user_cache_path

from everyrank.data.sources.listing import source_files
from everyrank.data.sources.settings import DatasetKind, Download, Store
from everyrank.data.sources.store_copy import StoreCopy
from everyrank.data.sources.stores import reason
from everyrank.utils.addresses import STARS, reveal, without_secrets
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.progress import Progress, echo
from everyrank.utils.storage import digest_of, sha256_of

ATTEMPTS = 3
FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 300
_TIMEOUTS_S = (10, 60)


def cache_folder(dataset: DatasetKind) -> Path:
    root = Path(os.environ.get("EVERYRANK_CACHE") or user_cache_path("everyrank")).expanduser()
    if isinstance(dataset.origin, Store):
        return root / "downloads" / f"store-{digest_of(dataset.source)[:16]}"
    name = str(dataset.sha256).lower()[:16] if dataset.is_url else dataset.source
    return root / "downloads" / name


def _transfer(session: requests.Session, url: str, partial: Path) -> None:
    """Complete `partial`, asking only for the bytes that it lacks."""
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUTS_S) as response:
        if response.status_code == requests.codes.range_not_satisfiable:
            return  # Nothing follows what is here; the checksum decides whether it is whole.
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            have = 0
        length = response.headers.get("Content-Length", "")
        total = have + int(length) if length.isdigit() else None
        progress = Progress(partial.stem.lstrip("."), total, "B", done=have)
        with partial.open("ab" if have else "wb") as file:
            # Raw bytes: servers label .gz files as gzip-encoded, and the checksum is of the file.
            for chunk in response.raw.stream(1 << 16, decode_content=False):
                progress.advance(file.write(chunk))


def _session() -> requests.Session:
    """urllib3 retries a request that gets no answer or a busy one, and honours Retry-After."""
    retry = urllib3.Retry(
        total=ATTEMPTS - 1,
        backoff_factor=FIRST_PAUSE_S,
        status_forcelist=(429, 500, 502, 503, 504),
        retry_after_max=LONGEST_PAUSE_S,
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
    return session


def _fetch_file(session: requests.Session, urls: list[str], path: Path, sha256: str | None) -> None:
    if path.exists():
        if sha256 in (None, sha256_of(path)):
            return
        echo(f"{path} has the wrong checksum; fetching it again")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    failures: dict[str, str] = {}
    for url in urls:
        if STARS in url:
            failures[url] = "records leave out its credentials; name the address in full"
            continue
        for _ in range(ATTEMPTS):  # For a body that is cut or wrong, which urllib3 leaves to us.
            try:
                _transfer(session, url, partial)
            except requests.RequestException as error:
                failures[url] = reason(error)
                break
            except urllib3.exceptions.HTTPError as error:
                failures[url] = reason(error)
                continue
            if sha256 in (None, found := sha256_of(partial)):
                partial.replace(path)
                return
            failures[url] = f"the file has sha256 {found}, not {sha256}"
            partial.unlink()
    raise DataError(
        f"{path.name} could not be downloaded:"
        f"{bullets(f'{without_secrets(url)}: {why}' for url, why in failures.items())}\n"
        f"Without a network, fetch it on another machine and put it at {path}"
    )


def fetch(dataset: DatasetKind) -> Path:
    """Return the folder of a download's verified files, fetching those that are not there."""
    download = dataset.origin
    if not isinstance(download, Download | Store):
        raise DataError(f"{dataset.source}: is not a download, so there is nothing to fetch.")
    folder = cache_folder(dataset)
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(download, Store):
        pauses = [FIRST_PAUSE_S * 2**attempt for attempt in range(ATTEMPTS - 1)]
        with FileLock(folder / ".lock"):
            StoreCopy(download.address, folder, pauses).update()
        return folder
    echo(f"{dataset.source}: licence: {download.licence}")
    with FileLock(folder / ".lock"), _session() as session:
        for name, sha256 in download.files.items():
            bases = (*(reveal(m, dataset.sha256) for m in dataset.mirrors), *download.mirrors)
            urls = [f"{base.rstrip('/')}/{quote(name)}" for base in bases]
            urls += [reveal(dataset.source, dataset.sha256)] if dataset.is_url else []
            try:
                _fetch_file(session, urls, folder / name, sha256)
            except DataError as error:
                lacking = [n for n in download.files if n != name and not (folder / n).exists()]
                listed = ", ".join(lacking[:4]) + (", ..." if len(lacking) > 4 else "")
                others = f"\n{len(lacking)} more belong in {folder}: {listed}" if lacking else ""
                raise DataError(f"{error}{others}") from error
        if download.sha256_of_all:
            joined = "".join(sha256_of(folder / name) for name in download.files)
            if hashlib.sha256(joined.encode()).hexdigest() != download.sha256_of_all:
                raise DataError(
                    f"{folder}: the files do not have the checksum of {dataset.source}. "
                    "Delete the folder to fetch them again."
                )
    return folder


def fetched_files(dataset: DatasetKind) -> dict[str, Path]:
    folder, origin = fetch(dataset), dataset.origin
    if isinstance(origin, Download):
        return {name: folder / name for name in origin.files}
    return source_files(folder)
