"""Generated documents and a small LLaMA, for `everyrank doctor`."""

import random
from pathlib import Path
from typing import Any


def trials(folder: Path, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
    dice, words = random.Random(0), ("every", "rank", "has", "the", "same", "weights")
    for number in range(10):
        (folder / f"{number}.txt").write_text(" ".join(dice.choices(words, k=6 + 2 * number)))
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = {"config": config, "max_seq_len": 64}
    lm = {"task": "lm", "global_batch": 4, "micro_batch": 2, "precision": "auto"}
    experiments = {"lm": lm | {"model": model}}
    if device == "cuda":
        experiments["lm_varlen"] = lm | {"model": model | {"attention": "varlen"}}
    return {"kind": "text", "source": str(folder)}, experiments
