"""Digests of settings, data and code, which decide what runs again and what may resume."""

import ast
import json
from functools import cache
from pathlib import Path

from everyrank.sources.listing import existing_shards, source_files
from everyrank.storage import digest_of, sha256_of, write_text
from everyrank.study.datasets import Meshes
from everyrank.study.experiments import Experiment
from everyrank.study.fields import expand_path
from everyrank.study.references import own_code, split_reference
from everyrank.study.schema import Run, Study
from everyrank.study.tasks import TASKS, Grpo, Piano

PACKAGE = Path(__file__).parent.parent

# Settings that change neither the weights nor the records, and so rerun nothing.
_OPERATIONAL = {"resources", "stall_timeout", "cache_mb", "keep_checkpoints", "trackers"}
# Settings that an unfinished run may change and still carry on.
_RESUMABLE = _OPERATIONAL | {"world_size", "nodes", "checkpoint_every"}


@cache
def code_digest(*parts: str) -> str:
    """Hash the named modules and packages of everyrank."""
    files = [
        file
        for part in parts
        for file in (*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*"))
        if file.suffix in (".py", ".html", ".css", ".js")
    ]
    return digest_of({str(file.relative_to(PACKAGE)): sha256_of(file) for file in files})


def _with_local_imports(path: Path, found: set[Path]) -> set[Path]:
    """Add a user's file, and the modules beside it that it imports, to `found`."""
    found.add(path)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or alias.name for alias in node.names]
            for top in {module.partition(".")[0] for module in modules}:
                found.update(path.parent.glob(f"{top}/**/*.py"))
                if (sibling := path.with_name(f"{top}.py")).is_file() and sibling not in found:
                    _with_local_imports(sibling, found)
    return found


def source_digest(settings: Experiment) -> str:
    """Hash the code that a run executes: the shared loop and its own task, but no other."""
    parts = ["training", "parallel", "shards", "checks/ledger", "checks/parity", "checks/replicas"]
    parts += ["tasks/base", *([f"tasks/{settings.task}"] if settings.task in TASKS else [])]
    own = [
        sha256_of(file)
        for reference in own_code(settings)
        for file in sorted(_with_local_imports(split_reference(reference)[0], set()))
    ]
    return digest_of([code_digest(*parts), own])


def _settings_for_digest(settings: Experiment, left_out: set[str]) -> dict[str, object]:
    values = settings.model_dump(mode="json", exclude=left_out)
    if isinstance(settings, Piano):
        del values["model"]["generate"]
    return values


def base_model_files(settings: Experiment) -> dict[str, Path]:
    """Return the files of the pretrained model that a run tunes, if that is given as a folder."""
    if isinstance(settings, Grpo) and (folder := expand_path(settings.model.name)).is_dir():
        return source_files(folder)
    return {}


def starting_point(settings: Experiment, weights: Path | None) -> str | None:
    """Hash the files that a run's first weights come from, if there are any."""
    files = [*base_model_files(settings).values(), *([weights] if weights else [])]
    return digest_of([sha256_of(path) for path in files if path.exists()]) if files else None


def resume_digest(settings: Experiment, fingerprint: str, start: str | None) -> str:
    """Runs with one resume digest follow the same path, whatever their world size."""
    values = _settings_for_digest(settings, _RESUMABLE | {"dataset", "init_from"})
    return digest_of([values, fingerprint, start, source_digest(settings)])


def weights_file(path: Path) -> Path:
    """Return the safetensors file that `init_from` means, given it or its folder."""
    return path / "model.safetensors" if path.is_dir() else path


class Digests:
    """The rerun digests of one study. Files count by content, so touching one changes nothing."""

    def __init__(self, study: Study) -> None:
        self._study = study
        path = study.layout.checksums
        self._checksums: dict[str, list] = json.loads(path.read_bytes()) if path.exists() else {}
        self._unsaved = False
        self.dataset = cache(self._dataset)

    def checksum(self, path: Path) -> str:
        """Return a file's sha256, reading it only if it has changed since it was last read."""
        status, key = path.stat(), str(path.absolute())
        signature = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if self._checksums.get(key, [])[:3] != signature:
            self._checksums[key], self._unsaved = [*signature, sha256_of(path)], True
        return str(self._checksums[key][3])

    def save(self) -> None:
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
        if isinstance(dataset, Meshes) and (shards := existing_shards(origin)):
            # These run to terabytes, so planning must not read them.
            values["source"] = {
                relative: path.exists() and (path.stat().st_size, path.stat().st_mtime_ns)
                for relative, path in shards.items()
            }
        elif isinstance(origin, Path):
            files = source_files(origin).items()
            values["source"] = {relative: self._content(path) for relative, path in files}
        code = (dataset.kind, "base", "build", "listing", "own_splits", "splits")
        return digest_of([values, code_digest("shards", *(f"sources/{part}" for part in code))])

    def audit(self, name: str) -> str:
        settings = self._study.datasets[name].audit.model_dump()
        return digest_of([settings, self.dataset(name), code_digest("checks/audit")])

    def run(self, run: Run) -> str:
        settings = run.settings
        parts = [self.dataset(settings.dataset), source_digest(settings)]
        if earlier := self._study.starting_run(run):
            parts.append(self.run(earlier))
        elif settings.init_from:
            parts.append(self._content(weights_file(settings.init_from)))
        parts += map(self._content, base_model_files(settings).values())
        return digest_of([_settings_for_digest(settings, _OPERATIONAL), parts])

    def music(self, run: Run) -> str:
        wanted = run.settings.model.generate
        prompt = wanted.prompt and self._content(expand_path(wanted.prompt))
        return digest_of([wanted.model_dump(), prompt, code_digest("music")])
