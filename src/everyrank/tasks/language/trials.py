"""Post-training of a tiny Qwen3 with random weights, for `everyrank doctor`."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config
from transformers.utils import logging


def _save_model(folder: Path) -> None:
    logging.disable_progress_bar()
    letters = ["<unk>", "<end>", *"0123456789Whatis +?\n"]
    inner = Tokenizer(models.BPE({t: n for n, t in enumerate(letters)}, [], unk_token="<unk>"))
    inner.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>").save_pretrained(folder)
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    config = Qwen3Config(vocab_size=len(letters), **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def dpo(folder: Path, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
    _save_model(folder)
    sizes = {"global_batch": 4, "micro_batch": 2, "max_test_samples": 2}
    trial = {"task": "dpo", "precision": "auto", "model": {"name": str(folder)}} | sizes
    return {"kind": "preferences", "source": "sum-preferences"}, {"dpo": trial}


def grpo(folder: Path, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
    _save_model(folder)
    # Random weights get no sum right, but their answers differ in length.
    model = {"name": str(folder), "group_size": 4, "completions_per_pass": 2, "kl": 0.1}
    model |= {"max_new_tokens": 8, "rewards": {"accuracy": 1, "length": 1}}
    trial = {"task": "grpo", "global_batch": 4, "micro_batch": 2, "max_test_samples": 2}
    experiments = {"grpo": trial | {"precision": "auto", "model": model}}
    for sampler in ("plain", "cuda_graph") if device == "cuda" else ():
        changed = model | {"sampler": sampler}
        experiments[f"grpo_{sampler}"] = experiments["grpo"] | {"model": changed}
    return {"kind": "prompts", "source": "sums"}, experiments
