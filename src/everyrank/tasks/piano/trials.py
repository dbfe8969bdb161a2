"""Generated pieces and small models, for `everyrank doctor`."""

import random
from pathlib import Path
from typing import Any

from everyrank.data.sources.midi.song import Note
from everyrank.data.sources.midi.tokens import to_score


def trials(folder: Path, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
    dice = random.Random(0)
    for number in range(8):
        notes = [Note(n / 4, 0.25, dice.randint(55, 70), 80) for n in range(40 + 9 * number)]
        (folder / f"{number}.mid").write_bytes(to_score(notes).dumps_midi())
    sizes = {"width": 64, "layers": 2, "heads": 2, "feed_forward": 96, "max_seq_len": 256}
    model = sizes | {"dropout": 0.1, "generate": {"samples": 0}}
    piano = {"task": "piano", "global_batch": 4, "micro_batch": 2, "precision": "auto"}
    experiments = {"piano": piano | {"model": model}}
    for kernel in ("sdpa", "eager", *(["flash_attention_2", "varlen"] if device == "cuda" else [])):
        experiments[f"piano_{kernel}"] = piano | {"model": model | {"attention": kernel}}
    changes: dict[str, Any] = {"split": {"tensor_parallel": 2}, "fsdp": {"strategy": "fsdp"}}
    changes["sharded"] = {"shard_weights": True}
    if device == "cuda":
        changes["compiled"] = {"compile": True, "stall_timeout": 600}
    for name, change in changes.items():
        experiments[f"piano_{name}"] = experiments["piano"] | change
    return {"kind": "midi", "source": str(folder)}, experiments
