"""Runs a model along groups of completions, and computes the prompt that each shares only once."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from everyrank.tasks.language.cache import run_with_cache


class Groups:
    """Gradients reach the prompts through the cached keys and values."""

    def __init__(self, model: Any, prompts: Tensor, prompt_mask: Tensor, group_size: int) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        self._seen = prompt_mask
        self.first_logits = self._logits(prompts, kept=1).repeat_interleave(group_size, dim=0)
        """For the first token of each completion, the groups one after another."""
        self._cache.batch_repeat_interleave(group_size)
        self._seen = prompt_mask.repeat_interleave(group_size, dim=0)

    def _logits(self, tokens: Tensor, kept: int) -> Tensor:
        positions = (self._seen.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        given = {"input_ids": tokens, "attention_mask": self._seen, "position_ids": positions}
        output = run_with_cache(self._model, self._cache, logits_to_keep=kept, **given)
        return output.logits.float()

    def extend(self, tokens: Tensor) -> Tensor:
        """Add tokens to each completion, and return the logits that follow each of them."""
        self._seen = torch.cat([self._seen, torch.ones_like(tokens)], dim=1)
        return self._logits(tokens, kept=tokens.shape[1])

    def keep(self, rows: Tensor) -> None:
        self._cache.batch_select_indices(rows)
        self._seen = self._seen[rows]
