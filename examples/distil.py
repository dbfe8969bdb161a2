"""Distillation: a small student learns from a frozen CNN, and from the labels more and more.

make STUDY=config/distil.yaml
"""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from everyrank import Panel, Picture, Predictions, Task, load_model


class Student(Task):
    def build_model(self) -> nn.Module:
        pixels, classes = math.prod(self.info["shape"]), len(self.info["classes"])
        return nn.Sequential(nn.Flatten(), nn.Linear(pixels, 64), nn.ReLU(), nn.Linear(64, classes))

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        logits, heat = model(batch["image"] / 255), self.settings.model.get("temperature", 4)
        targets = (self.uses["teacher"](batch["image"]) / heat).softmax(dim=1)
        soft = functional.kl_div((logits / heat).log_softmax(dim=1), targets, reduction="sum")
        hard = functional.cross_entropy(logits, batch["label"], reduction="sum")
        share = min(0.5, self.step / 500)
        return (1 - share) * heat**2 * soft + share * hard

    def evaluate(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        logits, labels = model(batch["image"] / 255), batch["label"]
        return {
            "loss": functional.cross_entropy(logits, labels, reduction="sum"),
            "accuracy": (logits.argmax(1) == labels).sum(),
            "agreement": (logits.argmax(1) == self.uses["teacher"](batch["image"]).argmax(1)).sum(),
            "predictions": Predictions(labels, logits=logits),
        }

    @staticmethod
    def panels(run: Any) -> list[Panel]:
        weights = load_model(run.folder)[1].weight[:16].view(-1, *run.info["shape"])
        pictures = [Picture(unit, f"unit {number}") for number, unit in enumerate(weights)]
        return [Panel("What the student's hidden units look for", pictures=pictures)]
