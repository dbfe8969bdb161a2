"""Tasks for `compile`: one that it has to get right, and some that it has to refuse."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from everyrank import Task


def block():
    return nn.Sequential(nn.Linear(2, 37), nn.GELU(), nn.Dropout(0.2), nn.Linear(37, 2))


class SeveralLengths(Task):
    """A micro-batch has 5 or 8 tokens a row, so the ranks meet the lengths in other orders."""

    def build_model(self):
        return nn.ModuleList([block(), block()])

    def loss(self, model, batch):
        tokens = batch["features"].view(-1, 8, 2)
        hidden = tokens[:, : 8 if batch["label"][0] else 5].contiguous()
        for layer in model:
            hidden = hidden + layer(hidden)
        return cross_entropy(hidden.mean(1), batch["label"], reduction="sum")


class CallsOnlyParts(Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(16, 2), nn.Tanh())

    def loss(self, model, batch):
        return cross_entropy(model[0](batch["features"]), batch["label"], reduction="sum")


class _Branches(nn.Linear):
    def forward(self, features):
        return super().forward(features if torch.any(features > 0) else -features)


class BranchesOnValues(CallsOnlyParts):
    def build_model(self):
        return nn.ModuleList([_Branches(16, 2)])
