"""`mlp`: two linear layers that classify the rows of a table."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everyrank.errors import StudyError
from everyrank.tasks.base import Loss, Task

_ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


class Mlp(nn.Module):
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


class MlpTask(Task):
    def build_model(self) -> nn.Module:
        wanted, columns = self.settings.model, len(self.info["columns"])
        classes = len(self.info["classes"])
        fitting = (1, 2) if classes <= 2 else (classes,)
        if wanted.inputs not in (None, columns) or wanted.outputs not in (None, *fitting):
            raise StudyError(
                f"the table has {columns} feature columns and {classes} classes. Set model.inputs "
                f"to {columns} and model.outputs to {fitting[0]}, or leave both out"
            )
        outputs = wanted.outputs or fitting[0]
        return Mlp(self.info["mean"], self.info["std"], wanted.hidden, outputs, wanted.activation)

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        logits, labels = model(batch["features"]).float(), batch["label"]
        if logits.shape[1] == 1:
            guesses = logits[:, 0] > 0
            total = functional.binary_cross_entropy_with_logits(
                logits[:, 0], labels.float(), reduction="sum"
            )
        else:
            guesses = logits.argmax(1)
            total = functional.cross_entropy(logits, labels, reduction="sum")
        return Loss(total, {"accuracy": (guesses == labels).sum()})
