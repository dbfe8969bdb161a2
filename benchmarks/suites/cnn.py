"""One epoch of the CNN on Fashion-MNIST."""

from argparse import Namespace
from pathlib import Path

from common import write_study

from suites import LITTLE_UNTIMED_WORK, Race, Rival, peer, shard, train


def races(folder: Path, options: Namespace) -> list[Race]:
    exact = {"task": "cnn", "dataset": "images", "epochs": 1, "device": options.device}
    exact |= LITTLE_UNTIMED_WORK
    datasets = {"images": {"kind": "images", "source": options.fashion_mnist}}
    study = write_study(folder, datasets, {"exact": exact, "ddp": exact | {"strategy": "ddp"}})
    ranks, recipe = options.ranks, [shard(study, "images"), "--device", options.device]
    rivals = [
        Rival("the plain recipe", lambda: peer("cnn_recipe", *recipe, ranks=ranks)),
        Rival("the recipe with DDP", lambda: peer("cnn_recipe", *recipe, "--ddp", ranks=ranks)),
        Rival("everyrank's `ddp`", lambda: train(study, "ddp", ranks)),
    ]
    if ranks > 1:
        rivals.append(Rival("everyrank on 1 rank", lambda: train(study, "exact", 1)))
    return [Race("CNN", "images/s", lambda: train(study, "exact", ranks), rivals)]
