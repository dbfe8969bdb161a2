"""The small piano LLaMA on two tensor-parallel ranks, with `tensor_slices` and without."""

from argparse import Namespace
from pathlib import Path

from common import write_study

from suites import LITTLE_UNTIMED_WORK, Race, Rival, shard, train


def races(folder: Path, options: Namespace) -> list[Race]:
    ordinary = {"task": "piano", "dataset": "songs", "device": options.device, "tensor_parallel": 2}
    ordinary |= {"steps": 100 if options.device == "cuda" else 4, "model": {"preset": "small"}}
    ordinary |= LITTLE_UNTIMED_WORK
    datasets = {"songs": {"kind": "midi", "source": "bach-chorales"}}
    experiments = {"ordinary": ordinary, "sliced": ordinary | {"tensor_slices": 4}}
    study = write_study(folder, datasets, experiments)
    shard(study, "songs")
    rival = Rival("ordinary tensor parallelism", lambda: train(study, "ordinary", 2))
    return [Race("Piano, small, in 4 slices", "rows/s", lambda: train(study, "sliced", 2), [rival])]
