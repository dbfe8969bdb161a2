"""One epoch of the CNN on Fashion-MNIST."""

from argparse import Namespace
from pathlib import Path

from common import write_study

from suites import Comparison, Race, peer, shard, train


def races(folder: Path, options: Namespace) -> list[Race]:
    exact = {"task": "cnn", "dataset": "images", "epochs": 1, "device": options.device}
    datasets = {"images": {"kind": "images", "source": options.fashion_mnist}}
    study = write_study(folder, datasets, {"exact": exact, "ddp": exact | {"strategy": "ddp"}})
    ranks, recipe = options.ranks, [shard(study, "images"), "--device", options.device]
    contenders = {
        "everyrank": lambda: train(study, "exact", ranks),
        "everyrank's `ddp`": lambda: train(study, "ddp", ranks),
        "the plain recipe": lambda: peer("cnn_recipe", *recipe, ranks=ranks),
        "the recipe with DDP": lambda: peer("cnn_recipe", *recipe, "--ddp", ranks=ranks),
    }
    comparisons = [
        Comparison("everyrank", "the plain recipe", 4),
        Comparison("everyrank", "the recipe with DDP", 2),
        Comparison("everyrank", "everyrank's `ddp`", 1 / 1.1),
    ]
    if ranks > 1:
        contenders["everyrank on 1 rank"] = lambda: train(study, "exact", 1)
        comparisons.append(Comparison("everyrank", "everyrank on 1 rank", 1.7))
    return [Race("CNN", "images/s", contenders, comparisons)]
