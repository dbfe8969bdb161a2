"""Tasks whose models use their blocks in ways that matter once the blocks are sharded."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from everyrank import Task


class Blocks(Task):
    def build_model(self):
        blocks = nn.ModuleList(nn.ModuleDict({"layer": nn.Linear(16, 16)}) for _ in range(2))
        return nn.ModuleDict({"blocks": blocks, "head": nn.Linear(16, 2)})

    def hidden(self, first, second, features):
        return second(first(features).tanh())

    def loss(self, model, batch):
        hidden = self.hidden(*(block["layer"] for block in model["blocks"]), batch["features"])
        return cross_entropy(model["head"](hidden), batch["label"], reduction="sum")


class PartlyReentrant(Blocks):
    def hidden(self, first, second, features):
        hidden = second(features)
        return first(checkpoint(first, hidden, use_reentrant=hidden.requires_grad).tanh())


class Picks(Blocks):
    def hidden(self, first, second, features):
        return (first, second)[torch.randint(2, ())](features)


class ReadsWeights(Blocks):
    def hidden(self, first, second, features):
        return second(features @ first.weight)


class PicksWhole(Picks):
    needs_whole_weights = True


class ReadsWeightsWhole(ReadsWeights):
    needs_whole_weights = True
