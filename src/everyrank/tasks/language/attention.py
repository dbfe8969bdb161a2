"""Runs a model on packed rows so that no token sees another sample."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from everyrank.tasks.language import varlen
from everyrank.tasks.language.models import (
    has_only_attention,
    last_logits_only,
    takes_our_mask,
    without_router_logits,
)
from everyrank.tasks.language.packing import Batch

_ROUNDING = 1e-4


def _mask_of(positions: Tensor) -> Tensor:
    places = torch.arange(positions.shape[1], device=positions.device)
    starts = places - positions
    return ((places <= places[:, None]) & (places >= starts[:, :, None]))[:, None]


def packed_logits(model: Any, batch: Batch, kept: int | None = None) -> Tensor:
    """Return the logits of each row, or of its last `kept` places."""
    inputs, positions = batch["inputs"], batch["positions"]
    (rows, width), kernel = inputs.shape, model.config._attn_implementation
    given: dict[str, Any] = without_router_logits(model)
    if kernel == "flash_attention_2":
        # transformers finds the boundaries for this kernel only in a batch of one row.
        inputs, positions = inputs.view(1, -1), positions.view(1, -1)
    elif kept:
        given |= last_logits_only(model, kept)
    if kernel == varlen.NAME:
        given |= varlen.arguments(batch)
    elif not inputs.is_cpu and takes_our_mask(model, width):
        # transformers would make the same mask, after waiting to see whether the rows are packed.
        given["attention_mask"] = _mask_of(positions)
    logits = model(input_ids=inputs, position_ids=positions, use_cache=False, **given).logits
    return logits.view(rows, -1, logits.shape[-1])[:, -(kept or width) :]


def _one_row_each(values: Tensor, batch: Batch) -> Tensor:
    return pad_sequence(list(values.flatten().split(batch["lengths"])), batch_first=True)


def _packed_again(logits: Tensor, batch: Batch) -> Tensor:
    joined = torch.cat([row[:n] for row, n in zip(logits, batch["lengths"], strict=True)])
    return joined.view(*batch["inputs"].shape, -1)


def unpacked_logits(model: Any, batch: Batch) -> Tensor:
    """The same for any causal model: each segment gets a row of its own, padded at its end."""
    inputs = _one_row_each(batch["inputs"], batch)
    output = model(input_ids=inputs, use_cache=False, **without_router_logits(model))
    return _packed_again(output.logits, batch)


def logits_and_router_loss(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Unpacked, since only an attention mask keeps padding out of the load-balancing loss."""
    inputs, mask = (_one_row_each(batch[name], batch) for name in ("inputs", "is_token"))
    output = model(
        input_ids=inputs, attention_mask=mask.long(), use_cache=False, output_router_logits=True
    )
    return _packed_again(output.logits, batch), output.aux_loss


@torch.no_grad()
def keeps_samples_apart(model: Any) -> bool:
    """Try whether restarting the positions is enough for this model, which is in `eval` mode."""
    if not has_only_attention(model):
        return False
    tokens = torch.arange(8)[None] % model.get_input_embeddings().num_embeddings
    batch = {"inputs": tokens, "positions": torch.arange(4).repeat(1, 2), "lengths": [4, 4]}
    packed, apart = packed_logits(model, batch), unpacked_logits(model, batch)
    return bool((packed - apart).abs().max() <= _ROUNDING * apart.abs().max())
