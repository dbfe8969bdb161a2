"""Runs a model along groups of completions, and computes the prompt that each shares only once."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from everyrank.tasks.language.cache import has_recurrent_state, run_with_cache
from everyrank.tasks.language.models import last_logits_only, takes_our_mask


class Groups:
    """Gradients reach the prompts through the cached keys and values."""

    def __init__(self, model: Any, prompts: Tensor, prompt_mask: Tensor, group_size: int) -> None:
        self._model, self.cache = model, DynamicCache(config=model.config)
        self.seen = prompt_mask
        self._has_no_attention = has_recurrent_state(self.cache) and not any(
            hasattr(layer, "keys") for layer in self.cache.layers
        )
        self.first_logits = self._logits(prompts, kept=1).repeat_interleave(group_size, dim=0)
        """For the first token of each completion, the groups one after another."""
        if has_recurrent_state(self.cache):  # Such layers can only be reordered.
            rows = torch.arange(len(prompts), device=prompts.device)
            self.cache.reorder_cache(rows.repeat_interleave(group_size))  # type: ignore[arg-type]
        else:
            self.cache.batch_repeat_interleave(group_size)
        self.seen = prompt_mask.repeat_interleave(group_size, dim=0)

    def _logits(self, tokens: Tensor, kept: int) -> Tensor:
        positions = (self.seen.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        given = {"input_ids": tokens, "attention_mask": self.seen, "position_ids": positions}
        if self._has_no_attention:  # Then a mask covers only the new tokens.
            given["attention_mask"] = self.seen[:, -tokens.shape[1] :]
        elif not tokens.is_cpu and takes_our_mask(self._model, self.seen.shape[1]):
            given["attention_mask"] = self._mask(tokens.shape[1])
        only_those = last_logits_only(self._model, kept)
        logits = run_with_cache(self._model, self.cache, **given, **only_those).logits
        return (logits if only_those else logits[:, -kept:]).float()

    def _mask(self, new: int) -> Tensor:
        """transformers would make the same, after waiting to see whether there is any padding."""
        seen = self.seen.bool()[:, None, None]
        if new == 1:
            return seen
        keys = torch.arange(seen.shape[-1], device=seen.device)
        queries = keys[-new:, None]
        return (seen & (keys < queries)) | (keys == queries)

    def extend(self, tokens: Tensor) -> Tensor:
        """Add tokens to each completion, and return the logits that follow each of them."""
        self.seen = torch.cat([self.seen, torch.ones_like(tokens)], dim=1)
        return self._logits(tokens, kept=tokens.shape[1])

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)  # type: ignore[arg-type]
        self.seen = self.seen[rows]
