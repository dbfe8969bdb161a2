"""torch's `varlen_attn` as an attention function for transformers. It runs only on CUDA."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from everyrank.tasks.language.packing import Batch
from everyrank.utils.errors import StudyError, TrainingError

NAME = "varlen"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")
_TRIAL_LENGTHS = (70, 1, 185)
_BF16_ERROR = 5e-2


def _kernel(
    inputs: list[Tensor], bounds: Tensor, longest: int, scale: float | None, window: int | None
) -> Tensor:
    """Take queries, keys and values as tokens x heads x features."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (tensor.to(torch.bfloat16) for tensor in inputs)
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1 and "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    elif group_size > 1:  # An older torch wants a key and a value for each query head.
        key, value = (tensor.repeat_interleave(group_size, dim=1) for tensor in (key, value))
    output: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)
    return output


@cache
def _compare_with_sdpa(device: torch.device) -> None:
    """Once in a process: outputs and gradients, against each piece alone in fp32 on the CPU."""
    shape, generator = (4, sum(_TRIAL_LENGTHS), 2, 64), torch.Generator().manual_seed(0)
    *given, upstream = torch.randn(shape, generator=generator)
    bounds = torch.tensor((0, *_TRIAL_LENGTHS)).cumsum(0).to(device, torch.int32)
    with torch.enable_grad():
        inputs = [tensor.clone().requires_grad_() for tensor in given]
        pieces = zip(*(x.transpose(0, 1).split(_TRIAL_LENGTHS, 1) for x in inputs), strict=True)
        alone = [scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in pieces]
        plain = torch.cat(alone, dim=1)
        ours = _kernel([x.to(device) for x in inputs], bounds, max(_TRIAL_LENGTHS), None, None)
        expected, found = (
            torch.stack([output.detach(), *torch.autograd.grad(output, inputs, upstream)])
            for output in (plain.transpose(0, 1).float(), ours.float().cpu())
        )
    error = float((found - expected).norm() / expected.norm())
    if not error < _BF16_ERROR:
        raise TrainingError(
            f"attention: varlen differs from torch's plain attention by {error:.0%} on {device}. "
            "Set model.attention: auto."
        )


def arguments(batch: Batch) -> dict[str, Any]:
    """Return what a model has to pass on to `attend`."""
    _compare_with_sdpa(batch["inputs"].device)
    # Given any mask of four dimensions, transformers builds none of its own.
    no_mask = batch["inputs"].new_empty((0, 0, 0, 0), dtype=torch.bool)
    longest = max(batch["lengths"])
    return {"attention_mask": no_mask, "cu_seq_lens_q": batch["bounds"], "max_length_q": longest}


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    if "cu_seq_lens_q" not in given:
        if attention_mask is not None and not attention_mask.numel():
            raise StudyError("this model cannot use attention: varlen. Set model.attention: auto")
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **given)
    lacking = [name for name in _UNSUPPORTED if given.get(name) is not None]
    if lacking := lacking + (["dropout"] if given.get("dropout") else []):
        raise StudyError(
            f"attention: varlen has no {', '.join(lacking)}, which this model's attention uses. "
            "Set model.attention: auto, or turn that off under model.config"
        )
    rows, heads, length, _ = query.shape
    flat = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    bounds, longest = given["cu_seq_lens_q"], given["max_length_q"]
    output = _kernel(flat, bounds, longest, given.get("scaling"), given.get("sliding_window"))
    return output.view(rows, length, heads, -1).to(value.dtype), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
