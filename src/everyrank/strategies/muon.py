"""`optimizer.name: muon`: torch's Muon for hidden matrices, and AdamW for all other weights."""

from typing import Any

import torch
from torch import Tensor, nn

from everyrank.core.tensors import to_local
from everyrank.strategies.dtensor import box, full_tensor
from everyrank.tasks.optimization import Optimizer
from everyrank.utils.errors import StudyError


def _output_layer(model: Any) -> nn.Module | None:
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    named = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return named or next(reversed(layers), None)


def hidden_matrices(model: nn.Module) -> set[str]:
    """Return the names of the trained matrices, but for embeddings and the output layer."""
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    others = {
        id(weight)
        for module in filter(None, (*embeddings, _output_layer(model)))
        for weight in module.parameters()
    }
    names = {
        name
        for name, weight in model.named_parameters()
        if weight.requires_grad and id(weight) not in others
        if weight.ndim == 2 and min(weight.shape) > 1 and not weight.is_complex()
    }
    if not names:
        raise StudyError("muon is for hidden weight matrices, and this model has none. Use adamw.")
    return names


class MuonWithAdamW(torch.optim.AdamW):
    """Groups with `is_hidden` go to Muon. Its update is scaled to AdamW's, so they share a rate."""

    def __init__(self, groups: list[dict[str, Any]], given: Optimizer) -> None:
        fused = not any(p.is_complex() for group in groups for p in group["params"])
        super().__init__(groups, lr=given.lr, betas=given.betas, eps=given.eps, fused=fused)
        self._momentum = given.momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["is_hidden"] else ():
                if weight.grad is not None:
                    self._update_matrix(weight, group)
                    weight.grad = None  # So that AdamW passes over it.
        super().step()

    def _update_matrix(self, weight: Tensor, group: dict[str, Any]) -> None:
        """Orthogonalizing needs the whole matrix, so shards are gathered one matrix at a time."""
        if "momentum_buffer" not in self.state[weight]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        parts = (weight, self.state[weight]["momentum_buffer"])
        whole, momentum = (full_tensor(part.detach()) for part in parts)
        whole.grad = full_tensor(weight.grad)
        options = {"momentum": self._momentum, "adjust_lr_fn": "match_rms_adamw"}
        muon = torch.optim.Muon([whole], group["lr"], group["weight_decay"], **options)  # type: ignore[arg-type]
        muon.state[whole]["momentum_buffer"] = momentum
        muon.step()
        own = tuple(slice(span.start, span.stop) for span in box(weight))
        for part, updated in zip(parts, (whole, momentum), strict=True):
            to_local(part.detach()).copy_(updated[own])
