"""ResNet-18 with random crops and flips, on the first images of Fashion-MNIST."""

from argparse import Namespace
from pathlib import Path

from common import write_study

from suites import LITTLE_UNTIMED_WORK, Race, Rival, peer, shard, train

GLOBAL_BATCH = 256
STEPS = {"cpu": 12, "cuda": 200}


def races(folder: Path, options: Namespace) -> list[Race]:
    ranks, images = options.ranks, GLOBAL_BATCH * STEPS[options.device]
    exact = {"task": "cnn", "dataset": "images", "device": options.device, "epochs": 1}
    # One pass a rank, as in the peer, so that both normalise over batches of one size.
    exact |= {"global_batch": GLOBAL_BATCH, "micro_batch": GLOBAL_BATCH // ranks}
    exact |= {"model": {"architecture": "resnet18", "augment": ["crop", "flip"]}}
    exact |= {"max_samples": images} | LITTLE_UNTIMED_WORK
    datasets = {"images": {"kind": "images", "source": options.fashion_mnist}}
    study = write_study(folder, datasets, {"exact": exact})
    recipe = [shard(study, "images"), images, GLOBAL_BATCH, "--device", options.device]
    rival = Rival(
        "torchvision's transforms, a DataLoader and DDP",
        lambda: peer("resnet_recipe", *recipe, ranks=ranks),
    )
    work = "ResNet-18 with augmentation"
    return [Race(work, "images/s", lambda: train(study, "exact", ranks), [rival])]
