"""The class that every task, built-in or a user's own, derives from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from everyrank.shards.codec import Sample
from everyrank.shards.rows import Positions, Rows, WholeSamples
from everyrank.shards.stream import collate
from everyrank.study.experiments import Experiment

WEIGHTS = "model.safetensors"


class Mean(NamedTuple):
    """A metric with a count of its own."""

    total: Tensor | float
    terms: int


class Loss(NamedTuple):
    total: Tensor
    """The loss summed, not averaged, over what `Task.count` counts."""
    metrics: Mapping[str, Any] = MappingProxyType({})
    """Columns of the `steps` table: sums to divide by the step's count, or `Mean`s."""


class Excerpt(NamedTuple):
    """The stretch of a sample that a row holds: all of it, unless the task packs tokens."""

    sample: Sample
    start: int
    stop: int


Row = list[Excerpt]


class Task(ABC):
    """Write `build_model` and `loss`; the rest has defaults.

    Draw random numbers from the global generators of torch, NumPy or `random`. They are seeded
    before every call, which keeps the result the same on any number of ranks.
    """

    unit = "samples"
    """What a sample's length is counted in."""
    has_unused_parameters = False
    """Set this if some passes leave trainable weights out."""
    generates = False
    """Set this to get `roll_out` called, and a model with whole weights there and in `evaluate`."""
    evaluates_at_start = False
    """Set this to score the model before training too."""
    saves_frozen_weights = True
    """Clear this if `build_model` restores them, as for a pretrained model with an adapter."""

    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        self.settings = settings
        """The experiment. `settings.model` holds the task's own keys."""
        self.info = info
        """Facts about the dataset, such as `classes`, `mean` and `std`."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the untrained model, on the CPU."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Loss:
        """Return the batch's loss as a sum. The loop divides it by the whole step's count."""

    def make_batch(self, samples: list[Sample], training: bool) -> Any:
        """Return tensors, in any nest of dicts, lists and tuples. Leave the samples unchanged."""
        return collate(samples)

    def roll_out(self, model: nn.Module, batch: Any, step: int) -> Any:
        """Complete a training batch with the current model's help, without gradients."""
        return batch

    def advise(self, steps: list[dict[str, Any]]) -> str | None:
        """After each step, return a warning if the rows of the `steps` table call for one."""
        return None

    def count(self, batch: Any, rows: int) -> int:
        """Return how many terms the loss of a batch of `rows` rows adds up."""
        return rows

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return sums or `Mean`s, whose averages become `test_<name>`, and maybe lists."""
        loss = as_loss(self.loss(model, batch))
        return {"loss": loss.total, **loss.metrics}

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        """Derive more from one evaluation's means and joined lists. JSON has to hold the result."""
        return results

    def rows(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        """Lay out the samples of an epoch as rows."""
        return WholeSamples(order, lengths)

    def prepare(self, rows: list[Row], training: bool) -> Any:
        """Turn the rows of a micro-batch into a batch."""
        return self.make_batch([row[0].sample for row in rows], training)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write `model.safetensors`, and whatever else it takes to use the model."""
        save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})


def as_loss(value: Tensor | Loss) -> Loss:
    return value if isinstance(value, Loss) else Loss(value)


class Objective(nn.Module):
    """A task and its model as one module, which strategies wrap while the task sees no wrapper."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device, bf16: bool) -> None:
        super().__init__()
        self.task, self.model = task, model.to(device)
        # Fused optimizers pair a weight with its gradient by place in memory, whatever the strides.
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        self._device_type, self._bf16 = device.type, bf16

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, torch.bfloat16, enabled=self._bf16)

    @torch.no_grad()
    def roll_out(self, batch: Any, step: int) -> Any:
        with self._autocast():
            return self.task.roll_out(self.model, batch, step)

    def forward(self, batch: Any, evaluating: bool = False) -> Any:
        with self._autocast():
            if evaluating:
                return self.task.evaluate(self.model, batch)
            return as_loss(self.task.loss(self.model, batch))
