"""GRPO on GSM8K with SmolLM2-135M and LoRA: two prompts a step, of eight 64-token completions."""

from argparse import Namespace
from pathlib import Path

from common import write_study

from suites import LITTLE_UNTIMED_WORK, Race, Rival, peer, shard, train

_PROMPTS = 2


def races(folder: Path, options: Namespace) -> list[Race]:
    grpo = {"task": "grpo", "dataset": "problems", "device": options.device, "steps": 2}
    grpo |= {"global_batch": _PROMPTS, "micro_batch": _PROMPTS // options.ranks}
    datasets = {"problems": {"kind": "prompts", "source": options.gsm8k}}
    study = write_study(folder, datasets, {"grpo": grpo | LITTLE_UNTIMED_WORK})
    shard(study, "problems")

    def ours() -> float:
        return 60 * train(study, "grpo", options.ranks) / _PROMPTS

    def trl() -> float:
        ranks = options.ranks if options.device == "cuda" else None
        return 60 * peer("grpo_trl", study, "grpo", ranks=ranks)

    return [Race("GRPO", "steps/min", ours, [Rival("TRL's GRPOTrainer", trl)])]
