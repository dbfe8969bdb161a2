"""A user's task that does the unusual things that the manual allows."""

import torch
from torch import nn

from everyrank import Loss, Mean, Task


class Experts(nn.Module):
    def __init__(self, transposed):
        super().__init__()
        weights = torch.randn(2, 16, 2) / 4
        if transposed:  # The same values, laid out differently in memory.
            weights = weights.mT.contiguous().mT
        self.experts = nn.ParameterList(weight.clone() for weight in weights)

    def forward(self, features):
        return features @ self.experts[int(features[0, 0] > features[0, 1])]


class Awkward(Task):
    has_unused_parameters = True

    def build_model(self):
        return Experts(self.settings.model.get("transposed"))

    def loss(self, model, batch):
        labels = batch["label"]
        total = nn.functional.cross_entropy(model(batch["features"]), labels, reduction="sum")
        return Loss(total, {"three": Mean(3 * labels.sum(), int(labels.sum()))})

    def summarise(self, results):
        return results | {"by_class": dict.fromkeys(range(12), 0.5)}
