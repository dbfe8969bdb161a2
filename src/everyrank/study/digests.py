"""Digests of files, code and datasets, which decide what is made again."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

from everyrank.data.sources import stores
from everyrank.data.sources.listing import source_files
from everyrank.data.sources.settings import Store
from everyrank.study.schema import Study
from everyrank.utils.import_graph import PARSED, code_digests
from everyrank.utils.marks import NotInKey, marked
from everyrank.utils.storage import Record, digest_of, sha256_of, write_text
from everyrank.utils.user_code import is_user_code


def content_digest(path: Path, checksum: Callable[[Path], str]) -> str:
    """Hash a file, or a folder's files with their names."""
    if not path.is_dir():
        return checksum(path)
    files = source_files(path).items()
    return digest_of({name: checksum(file) for name, file in files if "__pycache__/" not in name})


class Digests:
    """The digests of one study. Files count by content, so touching one changes nothing."""

    def __init__(self, study: Study) -> None:
        self._study = study
        path = study.layout.checksums
        self._checksums: dict[str, list] = json.loads(path.read_bytes()) if path.exists() else {}
        self._unsaved = False
        parsed = study.layout.parsed_code
        self._parsed_before = json.loads(parsed.read_bytes()) if parsed.exists() else {}
        PARSED.update(self._parsed_before)
        self._datasets = cache(self._dataset)
        self._listing = cache(stores.listing)
        self.code = cache(code_digests)
        self.content = cache(lambda path: content_digest(path, self._content))

    def checksum(self, path: Path) -> str:
        """Return a file's sha256, reading it only if it has changed since it was last read."""
        status, key = path.stat(), str(path.absolute())
        signature = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if self._checksums.get(key, [])[:3] != signature:
            self._checksums[key], self._unsaved = [*signature, sha256_of(path)], True
        return str(self._checksums[key][3])

    def listings(self) -> dict[str, stores.Listing]:
        """Of the sources that lie in stores, by address. Each is listed once."""
        origins = (dataset.origin for dataset in self._study.datasets.values())
        return {o.address: self._listing(o.address) for o in origins if isinstance(o, Store)}

    def save(self) -> None:
        if PARSED.keys() != self._parsed_before.keys():
            write_text(self._study.layout.parsed_code, json.dumps(PARSED))
        if self._unsaved:
            write_text(self._study.layout.checksums, json.dumps(self._checksums))
            self._unsaved = False

    def _content(self, path: Path) -> str:
        try:
            return self.checksum(path)
        except OSError as error:
            # Sharding reports such a file by name; here it only has to count as a change.
            return f"unreadable: {error.strerror}"

    def _source(self, name: str) -> Record:
        """Return the key `source` with its files' digests, if it names files."""
        dataset = self._study.datasets[name]
        if shards := dataset.existing_shards():
            # These run to terabytes, so planning must not read them.
            found: Record = {
                relative: path.exists() and (path.stat().st_size, path.stat().st_mtime_ns)
                for relative, path in shards.items()
            }
        elif isinstance(dataset.origin, Path):
            files = source_files(dataset.origin).items()
            found = {relative: self._content(path) for relative, path in files}
        elif isinstance(dataset.origin, Store):
            found = self._listing(dataset.origin.address).objects
        else:
            return {}
        return {"source": found}

    def _dataset(self, name: str, is_final: bool) -> str:
        dataset = self._study.datasets[name]
        settings = dataset.model_dump(mode="json", exclude=marked(dataset, NotInKey))
        if is_final or not isinstance(dataset.origin, Path):
            settings |= self._source(name)
        code = self.code(dataset.reader_reference, *filter(is_user_code, [dataset.kind]))
        return digest_of([settings, code, dataset.results_version])

    def dataset(self, name: str, is_final: bool = True) -> str:
        """Unless a local source is final, its content is left out."""
        return self._datasets(name, is_final)

    def audit(self, name: str, is_final: bool = True) -> str:
        settings = self._study.datasets[name].audit.model_dump()
        return digest_of([settings, self.dataset(name, is_final)])
