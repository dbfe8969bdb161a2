"""The LLaMA of `piano`."""

from typing import Any

from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from everyrank.tasks.language.models import checkpoint_activations
from everyrank.tasks.piano.settings import PianoModel


def _after_dropout(probability: float) -> Any:
    # On a block's output rather than inside attention: that keeps the fused kernels, and every
    # tensor-parallel rank draws the mask that one device would.
    def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (hook(module, inputs, output[0]), *output[1:])
        return functional.dropout(output, probability, module.training)

    return hook


def llama_config(wanted: PianoModel, vocabulary: list[str]) -> LlamaConfig:
    values: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(vocabulary),
        "hidden_size": wanted.width,
        "num_hidden_layers": wanted.layers,
        "num_attention_heads": wanted.heads,
        "intermediate_size": wanted.feed_forward,
        "max_position_embeddings": wanted.max_seq_len,
        "tie_word_embeddings": wanted.tie_embeddings,
    }
    for name in ("PAD", "BOS", "EOS"):
        token = f"{name}_None"
        values[f"{name.lower()}_token_id"] = (
            vocabulary.index(token) if token in vocabulary else None
        )
    return LlamaConfig(**values)


def build_llama(config: LlamaConfig, wanted: PianoModel, attention: str) -> nn.Module:
    config._attn_implementation = attention
    model: Any = LlamaForCausalLM(config)
    if wanted.activation_checkpointing:
        checkpoint_activations(model)
    for layer in model.model.layers if wanted.dropout else ():
        for block in (layer.self_attn, layer.mlp):
            block.register_forward_hook(_after_dropout(wanted.dropout))
    return model
