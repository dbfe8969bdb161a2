"""One script with `Steps` and with DDP, and one with `ExactTrainer` and with the Trainer."""

from argparse import Namespace
from pathlib import Path

from common import write_study

from suites import Race, Rival, peer, shard


def races(folder: Path, options: Namespace) -> list[Race]:
    study = write_study(folder, {"images": {"kind": "images", "source": options.fashion_mnist}}, {})
    shards, device, ranks = shard(study, "images"), options.device, options.ranks

    def script(way: str) -> float:
        return peer("own_loop", shards, device, way, ranks=ranks)

    def trainer(kind: str) -> float:
        return peer("either_trainer", device, kind, ranks=ranks)

    with_ddp = Rival("the same script with DDP", lambda: script("ddp"))
    stock = Rival("transformers' Trainer", lambda: trainer("stock"))
    return [
        Race("A script with `Steps`", "images/s", lambda: script("steps"), [with_ddp]),
        Race("`ExactTrainer`", "tokens/s", lambda: trainer("exact"), [stock]),
    ]
