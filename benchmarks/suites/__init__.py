"""What a suite hands to `speed.py`: races, in which everyrank and its rivals measure a rate."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from common import output_of, result, run

from everyrank import load_study
from everyrank.data.sources.settings import Download

PEERS = Path(__file__).parent.parent / "peers"
LITTLE_UNTIMED_WORK = {"max_test_samples": 1, "parity_steps": 1}


class Rival(NamedTuple):
    name: str
    rate: Callable[[], float]


@dataclass
class Race:
    work: str
    unit: str
    our_rate: Callable[[], float]
    rivals: list[Rival]


def shard(study: Path, dataset: str) -> Path:
    """Return the folder of the training split."""
    loaded = load_study(study)
    if isinstance(loaded.dataset(dataset).origin, Download):
        run("download", study, dataset)
    run("shard", study, dataset)
    return loaded.layout.data(dataset) / "train"


def bring_into_memory(folder: Path) -> None:
    """Read the files, so that no contender waits for the disk on behalf of the next."""
    for path in folder.iterdir():
        path.read_bytes()


def train(study: Path, experiment: str, ranks: int) -> float:
    """Train as the pipeline's rule does, and return rows a second."""
    run("train", study, experiment, "--force", ranks=ranks)
    record = result(study, experiment)
    if failed := [check for check in record["checks"] if not check["passed"]]:
        raise SystemExit(f"{experiment} failed its checks: {failed}")
    return record["metrics"]["samples_per_s"]


def peer(script: str, *arguments: object, ranks: int | None = None) -> float:
    """Run a script of `peers/`, under torchrun if given ranks. Its last word is its rate."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    start = [sys.executable, *([*torchrun, f"--nproc-per-node={ranks}"] if ranks else [])]
    return float(output_of([*start, *map(str, [PEERS / f"{script}.py", *arguments])]).split()[-1])
