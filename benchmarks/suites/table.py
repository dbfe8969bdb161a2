"""Sharding a CSV of a million rows, beside an earlier release: its time and its memory."""

import json
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import psutil
from common import SCRIPTS, released_checkout, write_study

from suites import Race, Rival

_RELEASE = "68737ac"
_ROWS, _FEATURES, _CORES = 1_000_000, 20, 2
_SECONDS_BETWEEN_LOOKS = 0.05


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    table = np.c_[random.standard_normal((rows, _FEATURES)), random.integers(0, 3, rows)]
    header = ",".join([*(f"x{number}" for number in range(_FEATURES)), "label"])
    np.savetxt(path, table, ["%.6f"] * _FEATURES + ["%d"], ",", header=header, comments="")


def _resident_bytes(process: psutil.Process) -> int:
    """Of a process and its workers. Pages that they share count for each."""
    try:
        return sum(p.memory_info().rss for p in [process, *process.children()])
    except psutil.NoSuchProcess:  # A worker has ended meanwhile. The next look will do.
        return 0


def shard(checkout: Path, study: Path) -> tuple[float, int, object]:
    """Return the seconds of the whole command, its peak memory, and what it has written."""
    shutil.rmtree(results := study.parent / "results", ignore_errors=True)
    command = [sys.executable, checkout / "scripts/shard.py", study, "rows", "--cores", str(_CORES)]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            peak = max(peak, _resident_bytes(job))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    seconds = time.perf_counter() - started
    if job.returncode:
        raise SystemExit(f"failed: {command}")
    data = results / "data/rows"
    manifests = [json.loads(path.read_text()) for path in sorted(data.glob("*/manifest.json"))]
    fingerprint = json.loads((data / "dataset.json").read_text())["fingerprint"]
    return seconds, peak, (fingerprint, manifests)


def races(folder: Path, options: Namespace) -> list[Race]:
    write_table(folder / "rows.csv", _ROWS)
    study = write_study(folder, {"rows": {"kind": "table", "source": folder / "rows.csv"}}, {})
    ours, theirs = SCRIPTS.parent, released_checkout(_RELEASE)
    written, peaks = [], {ours: [], theirs: []}

    def rows_a_second(checkout: Path) -> float:
        seconds, peak, shards = shard(checkout, study)
        written.append(shards)
        if shards != written[0]:
            raise SystemExit(f"the shards differ from those of {_RELEASE}")
        peaks[checkout].append(peak / 1e6)
        return _ROWS / seconds

    def rivals(figure: object) -> list[Rival]:
        return [Rival(f"release `{_RELEASE}`", figure)]

    work = "Sharding a CSV"
    return [
        Race(work, "rows/s", lambda: rows_a_second(ours), rivals(lambda: rows_a_second(theirs))),
        # The peaks of the runs that were just timed.
        Race(work, "MB at the peak (less is better)", peaks[ours].pop, rivals(peaks[theirs].pop)),
    ]
