"""Sharding a CSV of a million rows, beside pandas: its time and its memory."""

import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
from common import SCRIPTS, usage_of, write_study

from suites import PEERS, Race, Rival

_ROWS, _FEATURES, _CORES = 1_000_000, 20, 2


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    table = np.c_[random.standard_normal((rows, _FEATURES)), random.integers(0, 3, rows)]
    header = ",".join([*(f"x{number}" for number in range(_FEATURES)), "label"])
    np.savetxt(path, table, ["%.6f"] * _FEATURES + ["%d"], ",", header=header, comments="")


def races(folder: Path, options: Namespace) -> list[Race]:
    write_table(source := folder / "rows.csv", _ROWS)
    study = write_study(folder, {"rows": {"kind": "table", "source": source}}, {})
    ours = (SCRIPTS / "shard.py", study, "rows", "--cores", str(_CORES))
    theirs = (PEERS / "pandas_table.py", source, folder)
    peaks = {ours: [], theirs: []}

    def rows_a_second(command: tuple) -> float:
        shutil.rmtree(folder / "results", ignore_errors=True)
        usage = usage_of([sys.executable, *command], os.environ)
        peaks[command].append(usage.peak_mb)
        return _ROWS / usage.seconds

    def rivals(figure: object) -> list[Rival]:
        return [Rival("pandas, to Parquet", figure)]

    work = "Sharding a CSV"
    return [
        Race(work, "rows/s", lambda: rows_a_second(ours), rivals(lambda: rows_a_second(theirs))),
        # The peaks of the runs that were just timed.
        Race(work, "MB at the peak (less is better)", peaks[ours].pop, rivals(peaks[theirs].pop)),
    ]
