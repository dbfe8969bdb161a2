"""Sharding a CSV of a million rows, beside an earlier release: its time and its memory."""

import json
import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
from common import SCRIPTS, Usage, released_checkout, usage_of, write_study

from suites import Race, Rival

_RELEASE = "68737ac"
_ROWS, _FEATURES, _CORES = 1_000_000, 20, 2


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    table = np.c_[random.standard_normal((rows, _FEATURES)), random.integers(0, 3, rows)]
    header = ",".join([*(f"x{number}" for number in range(_FEATURES)), "label"])
    np.savetxt(path, table, ["%.6f"] * _FEATURES + ["%d"], ",", header=header, comments="")


def shard(checkout: Path, study: Path) -> tuple[Usage, object]:
    """Return what the whole command has taken, and what it has written."""
    shutil.rmtree(results := study.parent / "results", ignore_errors=True)
    command = [sys.executable, checkout / "scripts/shard.py", study, "rows", "--cores", str(_CORES)]
    usage = usage_of(command, os.environ | {"PYTHONPATH": str(checkout / "src")})
    data = results / "data/rows"
    manifests = [json.loads(path.read_text()) for path in sorted(data.glob("*/manifest.json"))]
    fingerprint = json.loads((data / "dataset.json").read_text())["fingerprint"]
    return usage, (fingerprint, manifests)


def races(folder: Path, options: Namespace) -> list[Race]:
    write_table(folder / "rows.csv", _ROWS)
    study = write_study(folder, {"rows": {"kind": "table", "source": folder / "rows.csv"}}, {})
    ours, theirs = SCRIPTS.parent, released_checkout(_RELEASE)
    written, peaks = [], {ours: [], theirs: []}

    def rows_a_second(checkout: Path) -> float:
        usage, shards = shard(checkout, study)
        written.append(shards)
        if shards != written[0]:
            raise SystemExit(f"the shards differ from those of {_RELEASE}")
        peaks[checkout].append(usage.peak_mb)
        return _ROWS / usage.seconds

    def rivals(figure: object) -> list[Rival]:
        return [Rival(f"release `{_RELEASE}`", figure)]

    work = "Sharding a CSV"
    return [
        Race(work, "rows/s", lambda: rows_a_second(ours), rivals(lambda: rows_a_second(theirs))),
        # The peaks of the runs that were just timed.
        Race(work, "MB at the peak (less is better)", peaks[ours].pop, rivals(peaks[theirs].pop)),
    ]
