"""Lists what lies at an fsspec address, such as `s3://bucket/corpus`."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from everyrank.data.sources.listing import is_clutter
from everyrank.utils.addresses import without_secrets
from everyrank.utils.errors import DataError, StudyError, describe, require, suggest
from everyrank.utils.storage import digest_of, write_text

_PINNED = "EVERYRANK_LISTINGS"
# Each kind of store has its own word for what changes with an object.
_CHECKSUMS = ("etag", "blob_id", "sha", "md5hash", "generation", "crc")
_TIMES = ("mtime", "modify", "lastmodified", "last_modified", "modificationtime", "created")
_WILDCARD = re.compile(r"[*?\[]")
_LONGEST_REASON = 300
_LONGEST_FILE_NAME = 255


class Listing(NamedTuple):
    prefix: str
    """What precedes each name in the store's own paths."""
    objects: dict[str, list[Any]]
    """The size and the version of each, by name."""

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.objects.values())


def reason(error: Exception) -> str:
    return without_secrets(describe(error))[:_LONGEST_REASON]


def check_protocols(address: str) -> None:
    """Without any request, and without importing the store's package."""
    from fsspec import available_protocols

    links = address.split("::") if "://" in address else []
    for protocol in (link.partition("://")[0] for link in links):
        if protocol in ("s3", "s3a"):
            require("s3fs", "s3", address)
        elif protocol not in (known := available_protocols()):
            raise StudyError(f"fsspec has no protocol '{protocol}'; {suggest(protocol, known)}")


def _options(address: str) -> dict[str, bool]:
    """s3fs reads a public bucket without credentials only if it is told to."""
    if not address.startswith(("s3://", "s3a://")):
        return {}
    from botocore.session import Session
    from fsspec.config import conf

    is_configured = {"key", "profile", "anon", "client_kwargs"} & conf.get("s3", {}).keys()
    return {} if is_configured or Session().get_credentials() else {"anon": True}


def open_store(address: str) -> tuple[Any, str]:
    """Return the file system, which finds its own credentials, and the path in it."""
    from fsspec import url_to_fs

    check_protocols(address)
    try:
        store, path = url_to_fs(address, **_options(address))
    except ImportError as error:
        raise StudyError(f"{address}: needs a package that is not installed. {error}") from error
    except Exception as error:  # Each store's library has errors of its own.
        raise _unlisted(address, error) from None
    store.invalidate_cache()
    return store, path


def _unlisted(address: str, error: Exception) -> StudyError:
    return StudyError(
        f"{address}: cannot be listed ({reason(error)}). Check the address, the network and the "
        "credentials; S3 takes them from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or from "
        "~/.aws, and a server other than Amazon's from AWS_ENDPOINT_URL."
    )


def _below(store: Any, path: str) -> Iterator[dict[str, Any]]:
    if store.async_impl:  # An object store, which lists all levels at once.
        yield from store.find(path, detail=True).values()
        return
    # For the others, `find` would pass over a folder that it cannot read.
    for entry in store.ls(path, detail=True):
        name = entry["name"].rstrip("/")
        if entry["type"] != "directory":
            yield entry
        elif name != path and not is_clutter(name.rpartition("/")[2]):
            yield from _below(store, name)


def _version(entry: dict[str, Any]) -> str | None:
    values = {key.lower(): value for key, value in entry.items()}
    return next((str(values[key]) for key in (*_CHECKSUMS, *_TIMES) if values.get(key)), None)


def _is_file_name(part: str) -> bool:
    return part not in ("", ".", "..") and len(os.fsencode(part)) <= _LONGEST_FILE_NAME


def list_store(address: str) -> Listing:
    """The address names a folder, one object, or the objects that match a glob pattern."""
    store, path = open_store(address)
    try:
        is_pattern = bool(_WILDCARD.search(path)) and ("*" in path or not store.exists(path))
        folder = _WILDCARD.split(path)[0].rpartition("/")[0] if is_pattern else path.rstrip("/")
        found = store.glob(path, detail=True).values() if is_pattern else _below(store, folder)
        entries = [e for e in found if e["type"] != "directory" and not e["name"].endswith("/")]
    except Exception as error:
        raise _unlisted(address, error) from None
    prefix = f"{folder}/" if folder else store.root_marker
    if [entry["name"] for entry in entries] == [folder]:
        prefix = folder[: folder.rfind("/") + 1]
    else:  # Some tools mark a folder with an empty object of its name.
        entries = [entry for entry in entries if entry["name"] != folder or entry["size"]]
    objects = {}
    for entry in entries:
        name = entry["name"].removeprefix(prefix)
        if not (entry["name"].startswith(prefix) and all(map(_is_file_name, name.split("/")))):
            raise DataError(f"{address}: its object '{name}' cannot be a file's path. Rename it.")
        if not any(map(is_clutter, name.split("/"))):
            objects[name] = [entry["size"], _version(entry)]
    if not objects:
        raise StudyError(f"{address}: holds no object. Correct the address.")
    if both := {str(parent) for name in objects for parent in Path(name).parents} & objects.keys():
        raise DataError(f"{address}: {min(both)} is an object and a folder too. Rename one.")
    return Listing(prefix, dict(sorted(objects.items())))


def _file_for(address: str, folder: Path) -> Path:
    return folder / f"{digest_of(address)[:16]}.json"


def pin_listings(listings: dict[str, Listing], folder: Path) -> None:
    """Have a pipeline's jobs see each store as its plan did, with no request of their own."""
    for address, found in listings.items():
        write_text(_file_for(address, folder), json.dumps(found))
    os.environ[_PINNED] = str(folder.absolute())


def listing(address: str) -> Listing:
    if _PINNED in os.environ and (pinned := _file_for(address, Path(os.environ[_PINNED]))).exists():
        return Listing(*json.loads(pinned.read_bytes()))
    return list_store(address)
