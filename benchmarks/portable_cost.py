"""The CPU time of a step of the quickstart's CNN and LLaMA, with `portable` and without."""

import argparse
import tempfile
from pathlib import Path

from common import write_study
from portable import work, write_sources

MODELS = {
    "cnn": {"task": "cnn", "dataset": "digits", "global_batch": 128},
    "llama": {"task": "piano", "dataset": "songs", "keep_best": False, "global_batch": 4},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    # The first run pays for the imports, and the second for what any run does once.
    lengths = {"first": 1, "short": 1, "long": 1 + steps}
    brief = {"parity_steps": 0, "evaluate_every": 0, "max_test_samples": 2}
    experiments = {
        f"{name}_{length}_{portable}": model | brief | {"steps": count, "portable": portable}
        for name, model in MODELS.items()
        for length, count in lengths.items()
        for portable in (False, True)
    }
    with tempfile.TemporaryDirectory() as temporary:
        sources = write_sources(Path(temporary))
        datasets = {name: sources[name] for name in ("digits", "songs")}
        study = write_study(Path(temporary), datasets, experiments)
        seconds = work(study, "--shard")["cpu_seconds"] | work(study, "--portable")["cpu_seconds"]
    for name in MODELS:
        usual, pinned = (
            (seconds[f"{name}_long_{portable}"] - seconds[f"{name}_short_{portable}"]) / steps
            for portable in (False, True)
        )
        print(f"{name}: {usual:.3f} s a step, {pinned:.3f} s if portable: {pinned / usual:.1f}x")


if __name__ == "__main__":
    main()
