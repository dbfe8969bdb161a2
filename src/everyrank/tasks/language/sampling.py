"""The plain sampler. It draws on the host, and completions leave the batch as they end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from everyrank.tasks.language.groups import Groups


class Sampling(NamedTuple):
    max_new_tokens: int
    stop_tokens: list[int]
    temperature: float = 1.0
    top_p: float = 1.0


class Completions(NamedTuple):
    """One row for each completion, the groups one after another."""

    tokens: Tensor
    mask: Tensor
    """True up to and including the end-of-text token."""
    log_probabilities: Tensor
    ended: Tensor
    passes: int
    """How often the model was called."""


def _draw(logits: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    """Turn numbers drawn beforehand into tokens, so that no row depends on its neighbours."""
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    cumulative = logits.softmax(dim=-1).double().cpu().cumsum(dim=-1)
    chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].to(logits.device)


@torch.no_grad()
def complete(
    model: Any,
    prompts: Tensor,
    prompt_mask: Tensor,
    uniforms: Tensor | None,
    settings: Sampling,
) -> Completions:
    """Complete left-padded prompts: greedily, or once for each row of `uniforms`."""
    device, rows = prompts.device, len(prompts) if uniforms is None else len(uniforms)
    groups = Groups(model, prompts, prompt_mask, rows // len(prompts))
    logits, stop_tokens = groups.first_logits, settings.stop_tokens
    shape = (rows, settings.max_new_tokens)
    tokens = torch.full(shape, stop_tokens[0], device=device)
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    log_probabilities, ended = torch.zeros(shape, device=device), mask[:, 0].clone()
    active, stops = torch.arange(rows, device=device), torch.tensor(stop_tokens, device=device)
    for place in range(settings.max_new_tokens):
        logits = logits[:, 0] / settings.temperature
        if uniforms is None:
            chosen = logits.argmax(dim=-1)
        else:
            chosen = _draw(logits, uniforms[active, place].cpu(), settings.top_p)
        tokens[active, place], mask[active, place] = chosen, True
        log_probabilities[active, place] = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
        going_on = ~torch.isin(chosen, stops)
        ended[active] = ~going_on
        if place + 1 == settings.max_new_tokens or not going_on.any():
            break
        if not going_on.all():
            groups.keep(going_on.nonzero()[:, 0])
            active, chosen = active[going_on], chosen[going_on]
        logits = groups.extend(chosen[:, None])
    used = slice(place + 1)
    return Completions(tokens[:, used], mask[:, used], log_probabilities[:, used], ended, place + 1)
