"""A rank's time and memory from its start to its first step, at two sizes of a corpus."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from common import command, output_of, run, run_folder, write_study
from corpus import TINY_LLAMA, write_corpus

_STEPS, _REPEATS = 200, 3
# Runs `train.py`, and ends it as a kill would after a number of steps.
_WATCH = """
import os, resource, runpy, sys, time
from everyrank.train.step import TrainStep
sys.argv, steps, run = sys.argv[2:], iter(range(int(sys.argv[1]) - 1, -1, -1)), TrainStep.run

def watched(*given):
    found = run(*given)
    if not next(steps):
        print(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, flush=True)
        os._exit(0)
    return found

TrainStep.run = watched
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def train_for(study: Path, steps: int) -> tuple[float, float]:
    """Return the seconds and the peak MB up to the end of these steps."""
    python, *script = command("train", study, "e")
    started = time.time()
    output = output_of(["env", "PYTHONHASHSEED=0", python, "-c", _WATCH, str(steps), *script])
    ended, peak = map(float, output.split()[-2:])
    return ended - started, peak


def prepare(folder: Path, megabytes: float) -> Path:
    write_corpus(folder / "corpus", megabytes * 1e6)
    model = {"config": TINY_LLAMA, "max_seq_len": 256}
    lm = {"task": "lm", "dataset": "web", "model": model, "checkpoint_every": _STEPS // 2}
    study = write_study(folder, {"web": {"kind": "text", "source": folder / "corpus"}}, {"e": lm})
    run("shard", study, "web", "--cores", 2)
    run("tokenize_text", study, "e", "--cores", 2)
    return study


def starts(study: Path) -> list[tuple[float, float]]:
    shutil.rmtree(run_folder(study, "e"), ignore_errors=True)
    fresh = train_for(study, 1)
    train_for(study, _STEPS)
    if not any(run_folder(study, "e").glob("checkpoints/step-*")):
        raise SystemExit("there is no checkpoint to resume from")
    return [fresh, train_for(study, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs=2, default=(100, 1000))
    sizes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        studies = [prepare(Path(folder, f"{size:g}"), size) for size in sizes]
        small, large = np.median([list(map(starts, studies)) for _ in range(_REPEATS)], axis=0)
    print(
        f"| First step | {sizes[0]:g}M tokens | {sizes[1]:g}M tokens | Time ratio | Memory ratio |"
    )
    print("| --- " * 5 + "|")
    for name, few, many in zip(("Of a run", "After a resume"), small, large, strict=True):
        figures = [f"{seconds:.1f} s, {peak:.0f} MB" for seconds, peak in (few, many)]
        print(f"| {' | '.join([name, *figures, *(f'{ratio:.2f}' for ratio in many / few)])} |")


if __name__ == "__main__":
    main()
