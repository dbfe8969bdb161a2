"""The piano LLaMA on Bach chorales: the small one, and on a GPU the large one too."""

import json
from argparse import Namespace
from pathlib import Path

from common import write_study

from everyrank import load_study
from everyrank.study.tasks import PianoModel
from suites import Comparison, Race, peer, shard, train

_LARGE = {"precision": "bf16", "global_batch": 64, "micro_batch": 16, "model": {"preset": "large"}}


def flops_per_token(model: PianoModel, vocabulary: int) -> int:
    """Forward and backward. Attention counts as causal, which is half of what PaLM counts."""
    in_layers = model.layers * model.width * (4 * model.width + 3 * model.feed_forward)
    attention = model.layers * model.width * model.max_seq_len
    return 6 * (in_layers + model.width * vocabulary + attention)


def _race(study: Path, name: str, ranks: int, share_of_peak: float | None) -> Race:
    loaded = load_study(study)
    settings = loaded.run(name).settings
    info = json.loads((loaded.layout.data("songs") / "dataset.json").read_text())["info"]
    flops, tokens = (
        flops_per_token(settings.model, len(info["vocabulary"])),
        settings.model.max_seq_len,
    )
    # On CPUs, the Trainer is faster as one process with a thread for each core.
    trainer_ranks = ranks if settings.device == "cuda" else None
    peak = ("matmul_peak", settings.device, settings.precision)
    contenders = {
        "everyrank": lambda: tokens * train(study, name, ranks),
        "everyrank's `ddp`": lambda: tokens * train(study, f"{name}_ddp", ranks),
        "transformers' Trainer": lambda: peer("piano_trainer", study, name, ranks=trainer_ranks),
        "the matmul peak": lambda: peer(*peak, ranks=ranks) / flops,
    }
    comparisons = [
        Comparison("everyrank", "transformers' Trainer", 1.3),
        Comparison("everyrank", "the matmul peak", share_of_peak),
        Comparison("everyrank", "everyrank's `ddp`", 1 / 1.1),
    ]
    return Race(f"Piano, {name}", "tokens/s", contenders, comparisons)


def races(folder: Path, options: Namespace) -> list[Race]:
    on_gpu = options.device == "cuda"
    small = {"task": "piano", "dataset": "songs", "device": options.device}
    small |= {"steps": 200 if on_gpu else 12, "max_test_samples": 1, "model": {"preset": "small"}}
    sizes = {"small": small} | ({"large": small | _LARGE} if on_gpu else {})
    with_ddp = {f"{name}_ddp": settings | {"strategy": "ddp"} for name, settings in sizes.items()}
    datasets = {"songs": {"kind": "midi", "source": "bach-chorales"}}
    study = write_study(folder, datasets, sizes | with_ddp)
    shard(study, "songs")
    shares = {"small": None, "large": 0.45} if on_gpu else {"small": 0.7}
    return [_race(study, name, options.ranks, shares[name]) for name in sizes]
