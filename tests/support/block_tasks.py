"""Tasks whose models use their blocks in ways that matter once the blocks are sharded."""

import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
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


class _Attention(nn.Module):
    """Between its split layers are a norm with one weight for all heads, and dropout."""

    def __init__(self):
        super().__init__()
        self.query, self.value, self.out = nn.Linear(4, 12), nn.Linear(4, 12), nn.Linear(12, 6)
        self.norm, self.head = nn.LayerNorm(3), nn.Linear(6, 2)

    def forward(self, features):
        tokens = features.view(-1, 4, 4)
        query, value = (
            layer(tokens).view(len(tokens), 4, -1, 3).transpose(1, 2)
            for layer in (self.query, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(
            self.norm(query), query, value, dropout_p=0.2 * self.training
        )
        return self.head(self.out(mixed.transpose(1, 2).flatten(2).tanh()).mean(1))


class Attends(Task):
    def build_model(self):
        return _Attention()

    def loss(self, model, batch):
        logits = model(batch["features"])
        return nn.functional.cross_entropy(logits, batch["label"], reduction="sum")

    def tensor_parallel_plan(self):
        plan = dict.fromkeys(("query", "value"), ColwiseParallel())
        return plan | {
            "out": RowwiseParallel(),
            "head": ColwiseParallel(output_layouts=Replicate()),
        }
