"""The network of `mlp`."""

import torch
from torch import Tensor, nn

_ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


class TwoLayers(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Tensor, std: Tensor, hidden: int, outputs: int, activation: str
    ) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self._takes_float64 = mean.dtype == torch.float64
        self.widen = nn.Linear(len(mean), hidden)
        self.activation = _ACTIVATIONS[activation]()
        self.narrow = nn.Linear(hidden, outputs)

    def forward(self, features: Tensor) -> Tensor:
        standardised = (features - self.mean) / self.std
        if self._takes_float64:  # Before this, float32 could not tell two Unix times apart.
            standardised = standardised.float()
        return self.narrow(self.activation(self.widen(standardised)))


class Regressor(TwoLayers):
    """Its layers work on a standardised label, and it predicts in the label's own unit."""

    label_mean: Tensor
    label_std: Tensor

    def __init__(
        self,
        mean: Tensor,
        std: Tensor,
        hidden: int,
        activation: str,
        label_mean: float,
        label_std: float,
    ) -> None:
        super().__init__(mean, std, hidden, 1, activation)
        self.register_buffer("label_mean", torch.tensor(label_mean, dtype=torch.float64))
        self.register_buffer("label_std", torch.tensor(label_std, dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features)[:, 0].double() * self.label_std + self.label_mean
