"""Merges an adapter into its model, and checks that a merged or saved model is the trained one."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from everyrank.tasks.language.models import unwrapped, without_router_logits
from everyrank.utils.errors import TrainingError

_ROWS, _TOKENS = 5, 6
_FP32_ERROR = 1e-3


@torch.no_grad()
def probe_logits(model: Any) -> Tensor:
    """Return a model's logits for some fixed tokens. It has to be on the CPU."""
    inner = unwrapped(model)
    vocabulary = inner.config.get_text_config().vocab_size
    tokens = torch.arange(_ROWS * _TOKENS).view(_ROWS, _TOKENS) * 37 % vocabulary
    kernel, was_training = inner.config._attn_implementation, model.training
    if needs_gpu := "flash" in kernel:
        inner.set_attn_implementation("eager")
    logits = model.eval()(input_ids=tokens, use_cache=False, **without_router_logits(model)).logits
    if needs_gpu:
        inner.set_attn_implementation(kernel)
    model.train(was_training)
    return logits.flatten(1)


def check_same_model(model: Any, expected: Tensor, description: str, advice: str) -> None:
    """The median row counts, since rounding can send a single token to another expert."""
    error = float(((probe_logits(model) - expected).norm(dim=1) / expected.norm(dim=1)).median())
    if not error <= _FP32_ERROR:
        raise TrainingError(
            f"{description} is not the model that was trained: its logits differ by {error:.1%}. "
            f"{advice}"
        )


def _untie_adapted_weights(model: Any) -> None:
    """An update to the output layer must not reach the input embeddings, nor the reverse."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if not hasattr(module, "get_delta_weight"):
            continue
        layer = module.get_base_layer()
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.clone(), layer.weight.requires_grad)
            inner = unwrapped(model)
            for config in (inner.config, inner.config.get_text_config()):
                config.tie_word_embeddings = False
            inner.all_tied_weights_keys = {}


def merge_adapter(model: Any, advice: str) -> Any:
    """Return the base model with the adapter added to its weights."""
    expected = probe_logits(model)
    _untie_adapted_weights(model)
    merged = model.merge_and_unload()
    check_same_model(merged, expected, "the model with its adapter merged in", advice)
    return merged
