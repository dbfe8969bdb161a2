"""The piano LLaMA on Bach chorales: the small one, and on a GPU the large one too."""

from argparse import Namespace
from pathlib import Path

import torch
from common import write_study
from peers.experiment import load_experiment

from everyrank.tasks.piano.settings import PianoModel
from suites import LITTLE_UNTIMED_WORK, Race, Rival, peer, shard, train

_RATED_BF16_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}
_LARGE = {"precision": "bf16", "global_batch": 64, "micro_batch": 16, "model": {"preset": "large"}}


def flops_per_token(model: PianoModel, vocabulary: int) -> int:
    """Forward and backward. Attention counts as causal, which is half of what PaLM counts."""
    in_layers = model.layers * model.width * (4 * model.width + 3 * model.feed_forward)
    attention = model.layers * model.width * model.max_seq_len
    return 6 * (in_layers + model.width * vocabulary + attention)


def _race(study: Path, name: str, ranks: int) -> Race:
    task, _ = load_experiment(study, name)
    settings, on_gpu = task.settings, task.settings.device == "cuda"
    flops = flops_per_token(settings.model, len(task.info["vocabulary"]))
    tokens = settings.model.max_seq_len

    def trainer() -> float:
        # On CPUs, it is faster as one process with a thread for each core.
        return peer("piano_trainer", study, name, ranks=ranks if on_gpu else None)

    def matmuls() -> float:
        return peer("matmul_peak", settings.device, settings.precision, ranks=ranks) / flops

    rivals = [
        Rival("transformers' Trainer", trainer),
        Rival("everyrank's `ddp`", lambda: tokens * train(study, f"{name}_ddp", ranks)),
        Rival("the measured matmul peak", matmuls),
    ]
    if name == "large" and (rated := _RATED_BF16_FLOPS.get(torch.cuda.get_device_name())):
        rivals.append(Rival("the rated peak (MFU)", lambda: ranks * rated / flops))
    return Race(f"Piano, {name}", "tokens/s", lambda: tokens * train(study, name, ranks), rivals)


def races(folder: Path, options: Namespace) -> list[Race]:
    on_gpu = options.device == "cuda"
    small = {"task": "piano", "dataset": "songs", "device": options.device}
    small |= {"steps": 200 if on_gpu else 10, "model": {"preset": "small"}} | LITTLE_UNTIMED_WORK
    sizes = {"small": small} | ({"large": small | _LARGE} if on_gpu else {})
    with_ddp = {f"{name}_ddp": settings | {"strategy": "ddp"} for name, settings in sizes.items()}
    datasets = {"songs": {"kind": "midi", "source": "bach-chorales"}}
    study = write_study(folder, datasets, sizes | with_ddp)
    shard(study, "songs")
    return [_race(study, name, options.ranks) for name in sizes]
