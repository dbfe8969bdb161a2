"""A sampler that keeps a GPU busy: logits stay there, and the host seldom waits for a result."""

from typing import Any

import torch
from torch import Tensor

from everyrank.tasks.language.groups import Groups
from everyrank.tasks.language.sampling import Completions, Sampling
from everyrank.tasks.language.static_decoding import StaticDecoder

TOKENS_BETWEEN_WAITS = 16
_CERTAINTY = 2.0**48


def _nucleus(weights: Tensor, top_p: float) -> Tensor:
    rising = weights.sort(dim=-1).values
    cumulative = rising.cumsum(dim=-1)
    dropped = (cumulative[:, -1:].double() * (1 - top_p)).long()
    first_kept = torch.searchsorted(cumulative, dropped, right=True)
    return weights * (weights >= rising.gather(1, first_kept.clamp(max=rising.shape[1] - 1)))


def draw(logits: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    """A GPU adds up floats in any order. As integers, probabilities always have the same sums."""
    weights = (logits.softmax(dim=-1) * _CERTAINTY).long()
    cumulative = (_nucleus(weights, top_p) if top_p < 1 else weights).cumsum(dim=-1)
    total = cumulative[:, -1:]
    target = torch.minimum((uniform[:, None] * total).long(), total - 1)
    chosen = torch.searchsorted(cumulative, target, right=True)
    return chosen[:, 0].clamp(max=logits.shape[1] - 1)  # Past the end only if a logit is NaN.


def _is_stop(tokens: Tensor, stop_tokens: list[int]) -> Tensor:
    return torch.stack([tokens == token for token in stop_tokens]).any(dim=0)


def _cut_at_their_ends(tokens: Tensor, scores: Tensor, how: Sampling, passes: int) -> Completions:
    stops = _is_stop(tokens, how.stop_tokens)
    mask = stops.cumsum(dim=1) == stops  # No stop token comes earlier.
    used = slice(int(mask.sum(dim=1).max()))
    tokens, scores = tokens.masked_fill(~mask, how.stop_tokens[0]), scores.masked_fill(~mask, 0)
    return Completions(tokens[:, used], mask[:, used], scores[:, used], stops.any(dim=1), passes)


@torch.no_grad()
def complete(
    model: Any,
    prompts: Tensor,
    prompt_mask: Tensor,
    uniforms: Tensor | None,
    how: Sampling,
    static: bool = False,
) -> Completions:
    """Like the plain sampler's. A completion runs on past its end until the host next looks."""
    device, rows = prompts.device, len(prompts) if uniforms is None else len(uniforms)
    groups = Groups(model, prompts, prompt_mask, rows // len(prompts))
    decoder = StaticDecoder(model, groups, how.max_new_tokens) if static else groups
    tokens = torch.full((rows, how.max_new_tokens), how.stop_tokens[0], device=device)
    scores, active = torch.zeros(tokens.shape, device=device), torch.arange(rows, device=device)
    chosen = None
    for first in range(0, how.max_new_tokens, TOKENS_BETWEEN_WAITS):
        last = min(first + TOKENS_BETWEEN_WAITS, how.max_new_tokens)
        new_tokens, new_scores = [], []
        for place in range(first, last):
            logits = groups.first_logits if chosen is None else decoder.extend(chosen[:, None])
            logits = logits[:, 0] / how.temperature
            if uniforms is None:
                chosen = logits.argmax(dim=-1)
            else:
                chosen = draw(logits, uniforms[active, place], how.top_p)
            new_tokens.append(chosen)
            new_scores.append(logits.log_softmax(dim=-1).gather(1, chosen[:, None]))
        tokens[active, first:last] = torch.stack(new_tokens, dim=1)
        scores[active, first:last] = torch.cat(new_scores, dim=1)
        if last == how.max_new_tokens:
            break
        have_ended = _is_stop(tokens[active, :last], how.stop_tokens).any(dim=1)
        if not (going_on := int((~have_ended).sum())):
            break
        if going_on < len(active) and not static:
            kept = have_ended.long().argsort(stable=True)[:going_on]
            groups.keep(kept)
            active, chosen = active[kept], new_tokens[-1][kept]
    return _cut_at_their_ends(tokens, scores, how, passes=last)
