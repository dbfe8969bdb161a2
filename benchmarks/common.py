"""What the benchmarks share: a study on disk, and the scripts that run it."""

import atexit
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "scripts"


def write_study(folder: Path, datasets: dict, experiments: dict) -> Path:
    path = folder / "study.yaml"
    study = {"results": folder / "results", "datasets": datasets, "experiments": experiments}
    path.write_text(json.dumps(study, default=str))
    return path


def command(script: str, *arguments: object, ranks: int | None = None) -> list[str]:
    launch = [SCRIPTS / "launch.py", "--ranks", ranks] if ranks else []
    return list(map(str, [sys.executable, *launch, SCRIPTS / f"{script}.py", *arguments]))


def output_of(arguments: list[str], folder: Path | None = None) -> str:
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        raise SystemExit(f"failed: {shlex.join(arguments)}\n{done.stdout}{done.stderr}")
    return done.stdout


@cache
def released_checkout(commit: str) -> Path:
    """Unpack a commit of this clone until the benchmark ends. Put its `src` on PYTHONPATH."""
    folder = Path(tempfile.mkdtemp(prefix=f"everyrank-{commit}-"))
    atexit.register(shutil.rmtree, folder)
    output_of(["git", "archive", f"--output={folder / 'release.tar'}", commit], SCRIPTS.parent)
    output_of(["tar", "--extract", "--file=release.tar"], folder)
    return folder


def run(script: str, *arguments: object, ranks: int | None = None) -> None:
    output_of(command(script, *arguments, ranks=ranks))


def run_folder(study: Path, experiment: str) -> Path:
    return study.parent / "results" / "runs" / experiment / "default"


def result(study: Path, experiment: str) -> dict:
    return json.loads((run_folder(study, experiment) / "result.json").read_text())
