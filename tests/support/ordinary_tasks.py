"""Tasks as users write them, each with one trait that everyrank has to bear or to point out."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from everyrank import Task


class Plain(Task):
    def build_model(self):
        return nn.Linear(16, 2)

    def loss(self, model, batch):
        return cross_entropy(model(batch["features"]), batch["label"], reduction="sum")


class Shifted(Plain):
    def make_batch(self, samples, training):
        batch = super().make_batch(samples, training)
        return batch | {"features": batch["features"] + torch.as_tensor(self.shift()).float()}


class IteratesASet(Shifted):
    def shift(self):
        return [ord(letter) / 100 for letter in set("abcdefghijklmnop")]


class DrawsInInit(Shifted):
    def __init__(self, settings, info):
        super().__init__(settings, info)
        self.drawn = torch.randn(16) + np.random.rand()

    def shift(self):
        return self.drawn


class UnseededGenerator(Shifted):
    def shift(self):
        return np.random.default_rng().random()


class SeededGenerator(Shifted):
    def __init__(self, settings, info):
        super().__init__(settings, info)
        self.shift = np.random.default_rng(0).random


class ChangesItsSamples(Plain):
    def make_batch(self, samples, training):
        for sample in samples:
            sample["features"] /= 2
        return super().make_batch(samples, training)


class CountsItsCalls(Plain):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        return super().loss(model, batch) * min(1, self.calls / 100)


class ReturnsAMean(Plain):
    def loss(self, model, batch):
        return cross_entropy(model(batch["features"]), batch["label"])


class FrozenBackbone(Plain):
    def build_model(self):
        frozen = nn.BatchNorm1d(16).eval().requires_grad_(False)
        return nn.Sequential(frozen, nn.Linear(16, 2), nn.BatchNorm1d(2))

    def loss(self, model, batch):
        doubled = {key: batch[key].repeat_interleave(2, 0) for key in ("features", "label")}
        return super().loss(model, doubled)  # BatchNorm cannot take the last, lone row.


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(32)), nn.Parameter(torch.randn(32))

    def forward(self, features):
        return features @ (self.a.view(16, 2) + self.b.view(16, 2))


class SharedGradients(Plain):
    def build_model(self):
        return TwoViews()


class Lazy(Plain):
    def build_model(self):
        return nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(2))


class TensorCount(Plain):
    def count(self, batch, rows):
        return (batch["label"] >= 0).sum()


class Bf16Weights(Plain):
    def build_model(self):
        return nn.Linear(16, 2, dtype=torch.bfloat16)

    def loss(self, model, batch):
        return super().loss(lambda features: model(features.bfloat16()).float(), batch)


class ComplexWeights(Plain):
    def build_model(self):
        return nn.Linear(16, 2, dtype=torch.complex64)

    def loss(self, model, batch):
        return super().loss(lambda features: model(features.cfloat()).abs(), batch)


class RunningCentre(nn.Linear):
    def __init__(self):
        super().__init__(16, 2)
        self.register_buffer("centre", torch.zeros(16), persistent=False)
        self.register_buffer("places", torch.arange(16).expand(3, -1), persistent=False)
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, features):
        if len(self.cache) < len(features):
            self.cache = torch.ones(len(features), 1)
        centred = (features - self.centre)[:, self.places[0]] * self.cache[: len(features)]
        if self.training:
            self.centre.lerp_(features.mean(dim=0), 0.5)
        return super().forward(centred)


class StateInUnsavedBuffer(Plain):
    buffer_reductions = {"centre": "mean"}

    def build_model(self):
        return RunningCentre()


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(16, 2)
        self.register_buffer("adjacency", torch.eye(16).to_sparse(), persistent=False)
        self.register_buffer("table", torch.zeros(16), persistent=False)
        self.ready = False

    def forward(self, features):
        if not self.ready:
            self.table, self.ready = torch.ones(16), True
        return super().forward((self.adjacency @ features.T).T.contiguous() * self.table)


class CachesInBuffers(Plain):
    def build_model(self):
        return Cached()


class Prices(Plain):
    def loss(self, model, batch):
        prices = 5e7 + 1e6 * batch["features"][:, :2]
        return (model(batch["features"]) - prices).square().sum()


class Scaled(Plain):
    def loss(self, model, batch):
        return super().loss(model, batch) * self.settings.model["scale"]


class OutOfMemory(Plain):
    def loss(self, model, batch):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class WithPlan(Plain):
    def build_model(self):
        return nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2))

    def tensor_parallel_plan(self):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        return {"0": ColwiseParallel(), "2": RowwiseParallel()}


class Wide(Plain):
    def build_model(self):
        sizes = [16, 1030, 1030, 1030, 2]
        return nn.Sequential(*(nn.Sequential(nn.Linear(*n), nn.Tanh()) for n in pairwise(sizes)))


class OwnOptimizer(Plain):
    def build_optimizer(self, groups):
        return torch.optim.RMSprop(groups, momentum=0.5)

    def lr_at_step(self, peak, step, steps):
        return peak / step


class CountingSgd(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["calls"] = self.state[weight].get("calls", 0) + 1
                weight -= group["lr"] * weight.grad / weight.norm() * self.state[weight]["calls"]


class PlainOptimizerState(Plain):
    def build_optimizer(self, groups):
        return CountingSgd(groups, {})
