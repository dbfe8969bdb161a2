"""SimCLR-style pretraining, in which every image of a step is a negative for all the others.

datasets:
  digits: {kind: images, source: mnist-5k}
experiments:
  simclr: {task: "examples/contrastive.py:Contrastive", dataset: digits, micro_batch: 32}
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everyrank import EmbeddingTask, Loss


class Encoder(nn.Module):
    def __init__(self, pixels: int) -> None:
        super().__init__()
        layers = (nn.Dropout(0.3), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, 32))
        self.layers = nn.Sequential(*layers)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images: Tensor) -> Tensor:
        return functional.normalize(self.layers(images.flatten(1) / 255))


class Contrastive(EmbeddingTask):
    def build_model(self) -> nn.Module:
        return Encoder(math.prod(self.info["shape"]))

    def embed(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Two views of each image: as it is, and moved by a pixel, each with its own dropout."""
        return model(batch["image"]), model(batch["image"].roll(1, dims=2))

    def step_loss(self, model: Any, embeddings: tuple[Tensor, Tensor]) -> Loss:
        first, second = embeddings
        logits = first @ second.T * model.log_scale.exp()
        targets = torch.arange(len(logits), device=logits.device)
        total = functional.cross_entropy(logits, targets, reduction="sum")
        return Loss(total, {"accuracy": (logits.argmax(1) == targets).sum()})
