"""Digests of files, code and datasets, which decide what is made again."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

from everyrank.data.sources.listing import source_files
from everyrank.study.schema import Study
from everyrank.utils.import_graph import PARSED, modules_behind
from everyrank.utils.storage import digest_of, sha256_of, write_text
from everyrank.utils.user_code import is_user_code


def code_digests(*references: str) -> dict[str, str]:
    """Return one digest for everyrank's modules behind the references, and one for each other."""
    modules = modules_behind(references)
    ours = {module.name: module.digest for module in modules if not module.is_user_code}
    digests = {"everyrank": digest_of(ours)}
    for module in modules:
        if module.is_user_code:  # Two folders may each have a module of one name.
            digests[module.name] = digests.get(module.name, "") + module.digest
    return digests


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
        self.dataset = cache(self._dataset)
        self.code = cache(code_digests)
        self.content = cache(lambda path: content_digest(path, self._content))

    def checksum(self, path: Path) -> str:
        """Return a file's sha256, reading it only if it has changed since it was last read."""
        status, key = path.stat(), str(path.absolute())
        signature = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if self._checksums.get(key, [])[:3] != signature:
            self._checksums[key], self._unsaved = [*signature, sha256_of(path)], True
        return str(self._checksums[key][3])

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

    def _dataset(self, name: str) -> str:
        dataset = self._study.datasets[name]
        origin = dataset.origin
        values = dataset.model_dump(mode="json", exclude={"audit", "mirrors"})
        if shards := dataset.existing_shards():
            # These run to terabytes, so planning must not read them.
            values["source"] = {
                relative: path.exists() and (path.stat().st_size, path.stat().st_mtime_ns)
                for relative, path in shards.items()
            }
        elif isinstance(origin, Path):
            files = source_files(origin).items()
            values["source"] = {relative: self._content(path) for relative, path in files}
        code = [dataset.reader_reference, *([dataset.kind] if is_user_code(dataset.kind) else [])]
        return digest_of([values, self.code("everyrank.data.sources.sharding", *code)])

    def audit(self, name: str) -> str:
        settings = self._study.datasets[name].audit.model_dump()
        return digest_of([settings, self.dataset(name), self.code("everyrank.data.audit.job")])
