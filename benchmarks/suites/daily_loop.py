"""From an edit to a result: `everyrank run` beside a plain script, and a sweep of tiny runs."""

import itertools
import shutil
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import SCRIPTS, output_of, write_study

from suites import PEERS, Race, Rival
from suites.table import write_table

_ROWS, _EPOCHS, _RUNS = 1000, 2, 12
_TASK = """
from torch import nn
from everyrank import Task

EDIT = {edit}

class Mine(Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))

    def loss(self, model, batch):
        logits = model(batch["features"])
        return nn.functional.cross_entropy(logits, batch["label"], reduction="sum")
"""


def _a_minute(folder: Path, *command: object) -> float:
    started = time.perf_counter()
    output_of(list(map(str, command)), folder)
    return 60 / (time.perf_counter() - started)


def _plain_script(rows: dict, number: int) -> list:
    return [sys.executable, PEERS / "plain_script.py", rows["source"], _EPOCHS, f"{number}.pt"]


def _edit_race(folder: Path, rows: dict) -> Race:
    folder.mkdir()
    mine = {"task": "mine.py:Mine", "dataset": "rows", "epochs": _EPOCHS}
    study = write_study(
        folder, {"rows": rows}, {"e": mine | {"global_batch": 64, "micro_batch": 64}}
    )
    edits = itertools.count()

    def after_an_edit() -> float:
        (folder / "mine.py").write_text(_TASK.format(edit=next(edits)))
        return _a_minute(folder, sys.executable, "-m", "everyrank", "run", study, "e")

    after_an_edit()  # This shards the data.
    plain = Rival("a plain PyTorch script", lambda: _a_minute(folder, *_plain_script(rows, 0)))
    return Race("`everyrank run` after an edit", "runs/min", after_an_edit, [plain])


def _sweep_race(folder: Path, rows: dict) -> Race:
    folder.mkdir()
    mlp = {"task": "mlp", "dataset": "rows", "epochs": _EPOCHS}
    study = write_study(folder, {"rows": rows}, {"e": mlp | {"sweep": {"seed": [*range(_RUNS)]}}})
    snakemake = [Path(sys.executable).with_name("snakemake"), "--cores", 2, "--configfile", study]

    def pipeline() -> float:
        for earlier in ("results", ".snakemake"):
            shutil.rmtree(folder / earlier, ignore_errors=True)
        return _RUNS * _a_minute(folder, *snakemake, "-s", SCRIPTS.parent / "Snakefile")

    def one_script(number: int) -> None:
        _a_minute(folder, "env", "OMP_NUM_THREADS=1", *_plain_script(rows, number))

    def scripts() -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(one_script, range(_RUNS)))
        return _RUNS * 60 / (time.perf_counter() - started)

    plain = Rival("plain scripts, two at a time", scripts)
    return Race(f"A sweep of {_RUNS} tiny MLPs", "runs/min", pipeline, [plain])


def races(folder: Path, options: Namespace) -> list[Race]:
    write_table(folder / "rows.csv", _ROWS)
    rows = {"kind": "table", "source": folder / "rows.csv"}
    return [_edit_race(folder / "edit", rows), _sweep_race(folder / "sweep", rows)]
