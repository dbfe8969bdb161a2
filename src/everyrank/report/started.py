"""The studies that the pipeline has started in a results folder, read from any directory."""

import json
import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from everyrank.report.activity import activity_of
from everyrank.study.layout import STARTED_IN, Layout
from everyrank.study.loading import load_started, load_study
from everyrank.study.run_folder import PROGRESS, RunFolder
from everyrank.study.schema import Study
from everyrank.study.sweeps import variants_of
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.storage import Record
from everyrank.utils.validation import Problems


def snapshots_in(results: Path) -> list[Path]:
    """Return the stored studies, the last one to be started first."""
    last = Layout(results).snapshot
    named = sorted(results.glob("studies/*/study.json"), key=lambda path: -path.stat().st_mtime)
    if not last.exists():
        return named
    # The last one's own copy is the better name for it: it stays when another study starts.
    copies = [path for path in named if path.read_bytes() == last.read_bytes()]
    return list(dict.fromkeys([*(copies or [last]), *named]))


def no_study(results: Path) -> DataError:
    below = [str(path.parent) for path in sorted(results.glob("*/study.json"))]
    advice = f"Did you mean {' or '.join(below)}?" if below else "Name a study's results folder."
    return DataError(f"{results}: no study has been started here. {advice}")


def _document(snapshot: Path) -> Record:
    try:
        return json.loads(snapshot.read_bytes())
    except ValueError as error:
        raise DataError(f"{snapshot}: damaged JSON ({error}). Start the study again.") from error


def run_names(snapshot: Path) -> list[tuple[str, str]]:
    """Return each run's experiment and name. This needs none of the study's sources or code."""
    problems, document = Problems(str(snapshot), {}), _document(snapshot)
    names = [
        (experiment, name)
        for experiment, given in (document.get("experiments") or {}).items()
        for variant in variants_of(given, ("experiments", experiment), problems)
        for name, _ in variant.runs(given, document.get("datasets"))
    ]
    problems.raise_any()
    return names


def _working_directory(results: Path, written: Path, snapshot: Path) -> Path:
    """Return where the study was started, or is now if it has moved with its results."""
    if not written.is_absolute() and ".." not in written.parts:
        for path in (Path(os.path.abspath(results)), results.resolve()):  # noqa: PTH100
            if written.parts and path.parts[-len(written.parts) :] == written.parts:
                return path.parents[len(written.parts) - 1]
    noted = snapshot.with_name(STARTED_IN)
    if noted.exists() and (recorded := Path(noted.read_text())).is_dir():
        return recorded
    return Path.cwd()


@contextmanager
def started_study(results: Path, snapshot: Path) -> Iterator[Study]:
    """Load a stored study, and run the block in the directory that it was started from."""
    written = Path(_document(snapshot).get("results", "results")).expanduser()
    directory = _working_directory(results, written, snapshot)
    has_moved = (directory / written).resolve() != results.resolve()
    root = results.resolve() if has_moved else written
    stored = root / snapshot.relative_to(results)
    with chdir(directory):
        try:
            study = load_study(stored, overrides={"results": str(root)} if has_moved else {})
        except StudyError as error:
            raise StudyError(
                f"{error}\nThe study's paths were looked for from {directory}. If it was started "
                "in another directory, run this command there."
            ) from error
        yield study


@contextmanager
def named_study(target: Path) -> Iterator[Study]:
    """Take a study file, or a results folder for the study that was last started there."""
    if target.is_file() or (target.suffix in (".yaml", ".yml", ".json") and not target.is_dir()):
        yield load_started(target)
    elif snapshots := snapshots_in(target):
        with started_study(target, snapshots[0]) as study:
            yield study
    else:
        raise no_study(target)


def has_moved_on(layout: Layout, snapshot: Path, runs: list[Record]) -> bool:
    """Is the stored `runs` table behind? File times alone do not tell, as a copy has new ones."""
    written_at = (layout.tables / "runs.csv").stat().st_mtime
    listed = {(row["experiment"], row["run"]): row for row in runs}

    def is_newer(path: Path) -> bool:
        return path.exists() and path.stat().st_mtime > written_at

    for name in run_names(snapshot):
        row, folder = listed.get(name), layout.run(*name)
        has_failed = row and row["status"] == "failed"
        signs = filter(None, (layout.training_log(*name), folder / PROGRESS))
        if activity_of(layout, *name).is_alive and (not has_failed or any(map(is_newer, signs))):
            return True
        if row is None:
            if is_newer(snapshot):
                return True
        elif row["status"] == "running":
            return True
        elif is_newer(folder / "result.json"):
            result = RunFolder(folder).result()
            if result and result["weights_sha256"] != row["weights_sha256"]:
                return True
    return False
