"""Decodes with tensors that never move, so that CUDA can replay each token as one graph."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, StaticLayer

from everyrank.tasks.language.cache import argument_name
from everyrank.tasks.language.groups import Groups
from everyrank.tasks.language.models import takes_our_mask, without_router_logits
from everyrank.utils.errors import StudyError


class StaticDecoder:
    """Takes over from `Groups` once the prompts are computed."""

    def __init__(self, model: Any, groups: Groups, max_new_tokens: int) -> None:
        seen = groups.seen
        length = seen.shape[1] + max_new_tokens
        if not takes_our_mask(model, length):
            raise StudyError(
                f"sampler: cuda_graph needs sdpa attention over all {length:,} tokens, which "
                f"{type(model).__name__} does not have. Set model.sampler: auto"
            )
        self._model = model
        grown: list[Any] = groups.cache.layers
        fixed: list[Any] = [StaticLayer(length) for _ in grown]
        for static, layer in zip(fixed, grown, strict=True):
            static.update(layer.keys, layer.values)
        self._cache = Cache(layers=fixed)
        self._is_no_padding = functional.pad(seen, (0, max_new_tokens), value=1).bool()
        self._places_ahead = torch.arange(length, device=seen.device) - seen.shape[1]
        self._positions = seen.sum(dim=1, keepdim=True)
        self._tokens = torch.zeros_like(self._positions)
        self._graph: Any = None

    def _step(self) -> Tensor:
        logits = self._model(
            input_ids=self._tokens,
            position_ids=self._positions,
            attention_mask=(self._is_no_padding & (self._places_ahead <= 0))[:, None, None],
            use_cache=True,
            **without_router_logits(self._model),
            **{argument_name(self._model): self._cache},
        ).logits
        self._positions.add_(1)
        self._places_ahead.sub_(1)
        return logits.float()

    def _step_and_record(self) -> Tensor:
        """The first step warms the kernels up on another stream. Recording then runs nothing."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        # The deterministic `index_copy_` sorts and checks on the host. One index cannot collide.
        torch.use_deterministic_algorithms(False)
        try:
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                first = self._step()
            torch.cuda.current_stream().wait_stream(side)
            self._graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog and the loader's threads may call CUDA meanwhile.
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self._logits = self._step()
        finally:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        first.record_stream(torch.cuda.current_stream())
        return first

    def extend(self, tokens: Tensor) -> Tensor:
        """Add one token to each completion. The next call overwrites the logits."""
        self._tokens.copy_(tokens)
        if not tokens.is_cuda:
            return self._step()
        if self._graph is None:
            return self._step_and_record()
        self._graph.replay()
        return self._logits
