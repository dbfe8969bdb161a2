"""What the benchmarks share: a study on disk, and the scripts that run it."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

SCRIPTS = Path(__file__).parent.parent / "scripts"
_SECONDS_BETWEEN_LOOKS = 0.1


def write_study(folder: Path, datasets: dict, experiments: dict) -> Path:
    path = folder / "study.yaml"
    study = {"results": folder / "results", "datasets": datasets, "experiments": experiments}
    path.write_text(json.dumps(study, default=str))
    return path


def command(script: str, *arguments: object, ranks: int | None = None) -> list[str]:
    launch = [SCRIPTS / "launch.py", "torchrun", "--nproc-per-node", ranks] if ranks else []
    return list(map(str, [sys.executable, *launch, SCRIPTS / f"{script}.py", *arguments]))


def output_of(arguments: list[str], folder: Path | None = None) -> str:
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        raise SystemExit(f"failed: {shlex.join(arguments)}\n{done.stdout}{done.stderr}")
    return done.stdout


class Usage(NamedTuple):
    seconds: float
    peak_mb: float
    """Resident, of the process and its workers together. Pages that they share count for each."""
    output: str


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return sum(p.memory_info().rss for p in [process, *process.children()])
    except psutil.NoSuchProcess:  # A worker has ended meanwhile. The next look will do.
        return 0


def usage_of(arguments: list, environment: dict[str, str] | None = None) -> Usage:
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        with psutil.Popen(list(map(str, arguments)), env=environment, stdout=output) as job:
            while job.poll() is None:
                peak = max(peak, _resident_bytes(job))
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        if job.returncode:
            raise SystemExit(f"failed: {arguments}")
        output.seek(0)
        return Usage(time.perf_counter() - started, peak / 1e6, output.read())


def run(script: str, *arguments: object, ranks: int | None = None) -> None:
    output_of(command(script, *arguments, ranks=ranks))


def run_folder(study: Path, experiment: str) -> Path:
    return study.parent / "results" / "runs" / experiment / "default"


def result(study: Path, experiment: str) -> dict:
    return json.loads((run_folder(study, experiment) / "result.json").read_text())
