"""A task whose `model` keys each plant one cause of another hash."""

import torch
from torch import nn

from everyrank import Task


class Planted(Task):
    def build_model(self):
        wanted = self.settings.model
        norm = nn.LayerNorm(8, eps=wanted.get("eps", 1e-5))
        model = nn.Sequential(nn.Linear(4, 8), norm, nn.GELU(), nn.Linear(8, 2))
        model.register_buffer("steps", torch.zeros(()))
        if "flip" in wanted:
            model[0].weight.register_hook(self._flip_a_bit)
        return model

    buffer_reductions = {"steps": "max"}

    def _flip_a_bit(self, gradient):
        flipped = gradient.clone()
        if self._step == self.settings.model["flip"]:
            flipped.view(torch.int32)[0, 0] ^= 1 << 20
        return flipped

    def make_batch(self, samples, training):
        batch = super().make_batch(samples, training)
        if self.settings.model.get("mirror"):
            batch["features"] = batch["features"].flip(1)
        return batch

    def loss(self, model, batch):
        model.steps += model.training
        self._step = int(model.steps)
        return nn.functional.cross_entropy(
            model(batch["features"]), batch["label"], reduction="sum"
        )

    def lr_at_step(self, peak, step, steps):
        return peak * (2 if step >= self.settings.model.get("doubled_from", steps + 1) else 1)
