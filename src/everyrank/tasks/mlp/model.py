"""The network of `mlp`."""

import torch
from torch import Tensor, nn

_ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


class TwoLayers(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: list[float], std: list[float], hidden: int, outputs: int, activation: str
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))
        self.widen = nn.Linear(len(mean), hidden)
        self.activation = _ACTIVATIONS[activation]()
        self.narrow = nn.Linear(hidden, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.narrow(self.activation(self.widen((features - self.mean) / self.std)))
