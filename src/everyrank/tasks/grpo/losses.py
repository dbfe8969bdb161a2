"""GRPO's loss.

It departs from the paper as TRL's defaults do: the loss is a mean over all completion tokens of
the step, not over each completion first, and the KL term is weighted by the probability ratio.
Each rollout serves one update, so the ratio leaves 1 only where sampling and training round
differently, as they do in bf16.
"""

from typing import Any

import torch
from torch import Tensor

from everyrank.tasks.grpo.settings import GrpoModel
from everyrank.tasks.language.scoring import log_probabilities

_SMALLEST_SPREAD = 1e-4


def advantages(rewards: Tensor) -> Tensor:
    """Normalise each row, which is one prompt's group. A completion without a reward gets 0."""
    found = torch.zeros_like(rewards)
    for row, group in zip(found, rewards, strict=True):
        if len((scored := group[~group.isnan()]).unique()) > 1:
            row[~group.isnan()] = (scored - scored.mean()) / (scored.std() + _SMALLEST_SPREAD)
    return found.flatten()


def loss_and_kl(model: Any, batch: dict[str, Any], settings: GrpoModel) -> tuple[Tensor, Tensor]:
    """Return both as sums over the completions' tokens."""
    now = log_probabilities(model, batch, settings.temperature, settings.completions_per_pass)
    mask = batch["mask"]
    ratio, advantage = ((now - batch["sampled"]) * mask).exp(), batch["advantages"][:, None]
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    gain = torch.minimum(ratio * advantage, clipped * advantage)
    gap = (batch["reference"] - now) * mask if settings.kl else torch.zeros_like(now)
    kl = (gap.exp() - gap - 1) * ratio
    return ((settings.kl * kl - gain) * mask).sum(), kl.detach().sum()
