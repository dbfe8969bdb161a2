"""Step time under `exact` as a ratio to `ddp`, on two ranks, in alternating repeats."""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import result, run, write_study

DATASETS = {
    "digits": {"kind": "images", "source": "mnist-5k"},
    "songs": {"kind": "midi", "source": "bach-chorales"},
}
WORK = {
    "cnn": {"task": "cnn", "dataset": "digits", "epochs": 6},
    "piano": {"task": "piano", "dataset": "songs", "steps": 4, "model": {"preset": "small"}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    quick = {"evaluate_every": 0, "max_test_samples": 4, "parity_steps": 0}
    experiments = {
        f"{name}_{strategy}": work | quick | {"strategy": strategy}
        for name, work in WORK.items()
        for strategy in ("exact", "ddp")
    }
    with tempfile.TemporaryDirectory() as folder:
        study = write_study(Path(folder), DATASETS, experiments)
        for dataset in DATASETS:
            run("shard", study, dataset)

        def rows_per_s(experiment: str) -> float:
            run("train", study, experiment, ranks=2)
            return result(study, experiment)["metrics"]["samples_per_s"]

        print("| Task | Step time, exact / ddp (median) | Lowest to highest |\n| --- | --- | --- |")
        for name in WORK:
            ratios = [
                rows_per_s(f"{name}_ddp") / rows_per_s(f"{name}_exact") for _ in range(repeats)
            ]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {name} | {statistics.median(ratios):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
