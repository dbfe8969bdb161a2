"""Runs everyrank beside its peers in alternating repeats, and writes a table of the ratios."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from suites import Race, counts

from everyrank.train.environment import processor

_TRAINING = (
    "adding",
    "cnn",
    "resnet",
    "own_loop",
    "uneven",
    "piano",
    "slices",
    "lm",
    "grpo",
    "dpo",
)
_DATA = ("table", "tokenizing", "audit", "reading")
SUITES = (*_TRAINING, "accompany", *_DATA, "daily_loop", "planning", "counts")
CORES = 2
OURS = "everyrank"
DEBIANS_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
HEADER = """| Work | Beside | everyrank | The other | Ratio |
| --- | --- | --- | --- | --- |"""


def measure(race: Race, repeats: int) -> dict[str, list[float]]:
    """Go through the contenders forwards, then backwards, so that drift favours none."""
    contenders = {OURS: race.our_rate} | {rival.name: rival.rate for rival in race.rivals}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    os.sync()  # Or the first contender would share its cores with the writing of the data.
    for repeat in range(repeats):
        for name in list(rates)[:: -1 if repeat % 2 else 1]:
            rates[name].append(contenders[name]())
            print(f"{race.work}: {name}: {rates[name][-1]:,.2f} {race.unit}", file=sys.stderr)
    return rates


def median_and_range(values: list[float]) -> str:
    digits = 0 if min(values) >= 100 else 2
    median, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})"


def table_rows(race: Race, rates: dict[str, list[float]]) -> Iterator[str]:
    for name, _ in race.rivals:
        ratios = [mine / theirs for mine, theirs in zip(rates[OURS], rates[name], strict=True)]
        figures = map(median_and_range, (rates[OURS], rates[name], ratios))
        yield f"| {' | '.join([f'{race.work}, {race.unit}', name, *figures])} |"


def describe(options: argparse.Namespace) -> str:
    hardware = f"{len(os.sched_getaffinity(0))} cores of {processor()}"
    hardware += f" with {torch.backends.cpu.get_cpu_capability()}"
    if options.device == "cuda":
        hardware += f", and {options.ranks} x {torch.cuda.get_device_name()}"
    libraries = ("torch", "transformers", "trl", "webdataset", "litdata", "snakemake")
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    return f"Median (range) of {options.repeats} repeats on {hardware}; {versions}."


def source(given: str) -> str:
    return str(Path(given).absolute()) if Path(given).exists() else given


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default a GPU, if any")
    images = DEBIANS_FASHION_MNIST if DEBIANS_FASHION_MNIST.is_dir() else "fashion-mnist"
    instead = "a folder, in place of the download"
    parser.add_argument("--fashion-mnist", type=source, default=str(images), help=instead)
    parser.add_argument("--gsm8k", type=source, default="gsm8k", help=instead)
    parser.add_argument("--text-gb", type=float, default=2, help="how much text to tokenize")
    parser.add_argument("--out", type=Path, default=Path("results/speed.md"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if options.repeats < 1:
        parser.error("--repeats has to be 1 or more")
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options.ranks = CORES if options.device == "cpu" else min(2, torch.cuda.device_count())
    if not options.ranks:
        parser.error("torch sees no GPU; use --device cpu")
    return options


def main() -> None:
    options = parse_options()
    if options.device == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])  # Children inherit it.
    options.out.parent.mkdir(parents=True, exist_ok=True)
    lines = [describe(options), "", HEADER]
    chosen = options.suites or SUITES
    for name in (name for name in chosen if name != "counts"):
        with tempfile.TemporaryDirectory() as folder:
            for race in import_module(f"suites.{name}").races(Path(folder), options):
                lines += table_rows(race, measure(race, options.repeats))
                options.out.write_text("\n".join(lines) + "\n")  # A later failure loses nothing.
    if "counts" in chosen:
        lines += ["", *counts.table()]
        options.out.write_text("\n".join(lines) + "\n")
    print(*lines, f"\nWritten to {options.out}", sep="\n")


if __name__ == "__main__":
    main()
