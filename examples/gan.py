"""A GAN on small images: two phases in each step, and generated pictures in the report.

make STUDY=config/gan.yaml
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everyrank import Panel, Picture, Task, load_model

NOISE = 32


class Gan(Task):
    phases = {"critic": ["critic.*"], "generator": ["generator.*"]}

    def build_model(self) -> nn.Module:
        pixels = math.prod(self.info["shape"])
        generator = nn.Sequential(nn.Linear(NOISE, 256), nn.ReLU(), nn.Linear(256, pixels))
        critic = nn.Sequential(nn.Linear(pixels, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))
        return nn.ModuleDict({"generator": generator.append(nn.Sigmoid()), "critic": critic})

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        real = batch["image"].flatten(1) / 255
        fake = model.generator(torch.randn(len(real), NOISE, device=real.device))
        if self.phase == "generator":
            return functional.softplus(-model.critic(fake)).sum()
        on_real, on_fake = model.critic(real), model.critic(fake.detach())
        return (functional.softplus(-on_real) + functional.softplus(on_fake)).sum()

    @staticmethod
    def panels(run: Any) -> list[Panel]:
        images = load_model(run.folder).generator(torch.randn(16, NOISE))
        pictures = [Picture(image) for image in images.view(-1, *run.info["shape"])]
        return [Panel("Generated images", pictures=pictures)]
