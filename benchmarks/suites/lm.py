"""distilgpt2, fully fine-tuned on the Python language reference."""

from argparse import Namespace
from pathlib import Path

from common import write_study

from suites import LITTLE_UNTIMED_WORK, Race, Rival, peer, shard, train

_MODEL = "distilbert/distilgpt2"
_ON_CPU = {"steps": 4, "global_batch": 8, "micro_batch": 2}
_ON_GPU = {"steps": 50, "global_batch": 32, "micro_batch": 8, "precision": "bf16"}


def races(folder: Path, options: Namespace) -> list[Race]:
    on_gpu = options.device == "cuda"
    tokens = 512 if on_gpu else 256
    lm = {"task": "lm", "dataset": "reference", "device": options.device}
    lm |= {"model": {"name": _MODEL, "max_seq_len": tokens}} | (_ON_GPU if on_gpu else _ON_CPU)
    datasets = {"reference": {"kind": "text", "source": "python-docs"}}
    study = write_study(folder, datasets, {"lm": lm | LITTLE_UNTIMED_WORK})
    shard(study, "reference")

    def ours() -> float:
        return tokens * train(study, "lm", options.ranks)

    def trainer() -> float:
        # On CPUs, it runs as one process with a thread for each core, as for piano.
        return peer("lm_trainer", study, "lm", ranks=options.ranks if on_gpu else None)

    return [Race("lm, distilgpt2", "tokens/s", ours, [Rival("transformers' Trainer", trainer)])]
