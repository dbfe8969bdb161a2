"""DPO on GSM8K with SmolLM2-135M and LoRA: a problem's own solution against the next one's."""

import json
from argparse import Namespace
from pathlib import Path

from common import write_study

from everyrank import ShardDataset
from suites import LITTLE_UNTIMED_WORK, Race, Rival, peer, shard, train

_PAIRS = 40


def races(folder: Path, options: Namespace) -> list[Race]:
    study = write_study(folder, {"problems": {"kind": "prompts", "source": options.gsm8k}}, {})
    problems = ShardDataset(shard(study, "problems"))
    with (folder / "pairs.jsonl").open("w") as file:
        for own, other in ((problems[n], problems[n + 1]) for n in range(_PAIRS)):
            chosen, rejected = (
                [{"role": "assistant", "content": p["answer"]}] for p in (own, other)
            )
            prompt = [{"role": "user", "content": own["question"]}]
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)
    dpo = {"task": "dpo", "dataset": "pairs", "device": options.device, "steps": 3}
    dpo |= {
        "global_batch": 4,
        "micro_batch": 1,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    }
    datasets = {"pairs": {"kind": "preferences", "source": folder / "pairs.jsonl"}}
    study = write_study(folder, datasets, {"dpo": dpo | LITTLE_UNTIMED_WORK})
    shard(study, "pairs")

    def trl() -> float:
        # On CPUs, it is one process with a thread for each core.
        ranks = options.ranks if options.device == "cuda" else None
        return 60 * peer("dpo_trl", study, "dpo", ranks=ranks)

    def ours() -> float:
        return 60 * train(study, "dpo", options.ranks)

    return [Race("DPO", "pairs/min", ours, [Rival("TRL's DPOTrainer", trl)])]
