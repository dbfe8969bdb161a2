"""GRPO's loss.

It departs from the paper as TRL's defaults do: the loss is a mean over all completion tokens of
the step, not over each completion first, and the KL term is weighted by the probability ratio.
Each rollout serves one update, so the ratio leaves 1 only where sampling and training round
differently, as they do in bf16.
"""

from typing import Any

import torch
from torch import Tensor

from everyrank.study.tasks import GrpoModel
from everyrank.tasks.grpo.sampling import positions_of

_SMALLEST_SPREAD = 1e-4


def advantages(rewards: Tensor) -> Tensor:
    """Normalise each row of rewards, which is one prompt's group."""
    spread = rewards.std(dim=1, keepdim=True) + _SMALLEST_SPREAD
    return ((rewards - rewards.mean(dim=1, keepdim=True)) / spread).flatten()


def log_probabilities(model: Any, batch: dict[str, Any], temperature: float) -> Tensor:
    """Score each completion token. Only those positions get logits."""
    tokens, group = batch["tokens"], len(batch["tokens"]) // len(batch["prompts"])
    inputs = torch.cat([batch["prompts"].repeat_interleave(group, 0), tokens[:, :-1]], dim=1)
    # Padding follows a completion's end, where causal attention already hides it.
    prompt_mask = batch["prompt_mask"].repeat_interleave(group, 0)
    mask = torch.cat([prompt_mask, torch.ones_like(tokens[:, :-1])], dim=1)
    given = {"attention_mask": mask, "position_ids": positions_of(mask), "use_cache": False}
    logits = model(input_ids=inputs, logits_to_keep=tokens.shape[1], **given).logits
    logits = logits.float() / temperature
    return logits.gather(2, tokens[..., None])[..., 0] - logits.logsumexp(dim=2)


def loss_and_kl(model: Any, batch: dict[str, Any], settings: GrpoModel) -> tuple[Tensor, Tensor]:
    """Return both as sums over the completions' tokens."""
    now, mask = log_probabilities(model, batch, settings.temperature), batch["mask"]
    ratio, advantage = ((now - batch["sampled"]) * mask).exp(), batch["advantages"][:, None]
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    gain = torch.minimum(ratio * advantage, clipped * advantage)
    gap = (batch["reference"] - now) * mask if settings.kl else torch.zeros_like(now)
    kl = (gap.exp() - gap - 1) * ratio
    return ((settings.kl * kl - gain) * mask).sum(), kl.detach().sum()
