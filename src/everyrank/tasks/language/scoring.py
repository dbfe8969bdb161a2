"""The log-probabilities of completions, where several follow each prompt."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache

from everyrank.tasks.language.cache import has_recurrent_state
from everyrank.tasks.language.groups import Groups
from everyrank.tasks.language.models import without_router_logits


def _score(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    logits = logits if temperature == 1 else logits / temperature  # A step's largest tensor.
    losses = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
    return -losses.view_as(tokens)


def _score_without_cache(
    model: Any, prompts: Tensor, prompt_mask: Tensor, tokens: Tensor, temperature: float
) -> Tensor:
    """Each completion follows a copy of its prompt, and all padding goes to the end."""
    group_size, width = len(tokens) // len(prompts), prompts.shape[1]
    rows = torch.cat([prompts.repeat_interleave(group_size, dim=0), tokens], dim=1)
    padding = width - prompt_mask.sum(dim=1, keepdim=True).repeat_interleave(group_size, dim=0)
    places = torch.arange(rows.shape[1], device=rows.device)
    inputs = rows.gather(1, (places + padding) % rows.shape[1])
    logits = model(input_ids=inputs, use_cache=False, **without_router_logits(model)).logits
    before_each_token = places[width - 1 : -1] - padding
    row_numbers = torch.arange(len(rows), device=rows.device)[:, None]
    return _score(logits[row_numbers, before_each_token].float(), tokens, temperature)


def _score_groups(
    model: Any, prompts: Tensor, prompt_mask: Tensor, tokens: Tensor, temperature: float
) -> Tensor:
    if has_recurrent_state(DynamicCache(config=model.config)):  # No gradient passes through it.
        return _score_without_cache(model, prompts, prompt_mask, tokens, temperature)
    groups = Groups(model, prompts, prompt_mask, len(tokens) // len(prompts))
    first = _score(groups.first_logits, tokens[:, :1], temperature)
    # The last token goes in too, and its score is dropped. So completions of one token also take
    # a second forward pass, which the other ranks wait for if the weights are sharded.
    later = _score(groups.extend(tokens), tokens.roll(-1, dims=1), temperature)
    return torch.cat([first, later[:, :-1]], dim=1)


def log_probabilities(
    model: Any, batch: dict[str, Any], temperature: float = 1, per_pass: int | None = None
) -> Tensor:
    """Score each completion token. Padding follows the end, where causal attention hides it.

    With `per_pass`, the logits and activations of only so many completions of each prompt exist
    at a time, and the backward pass computes them again.
    """
    tokens, prompts = batch["tokens"], (batch["prompts"], batch["prompt_mask"])
    if per_pass is None:
        return _score_groups(model, *prompts, tokens, temperature)
    scores = []
    for part in tokens.unflatten(0, (len(batch["prompts"]), -1)).split(per_pass, dim=1):
        given = (model, *prompts, part.flatten(0, 1), temperature)
        found = checkpoint(_score_groups, *given, use_reentrant=False, preserve_rng_state=False)
        scores.append(found.view(part.shape))
    return torch.cat(scores, dim=1).flatten(0, 1)
