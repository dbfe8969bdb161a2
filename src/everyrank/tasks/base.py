"""The class that every task, built-in or a user's own, derives from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from everyrank.errors import StudyError
from everyrank.panels import Panel
from everyrank.shards.codec import Sample
from everyrank.shards.reader import ShardDataset
from everyrank.shards.rows import Positions, Rows, WholeSamples
from everyrank.shards.stream import collate
from everyrank.tasks.finished import FinishedRun
from everyrank.tasks.settings import WEIGHTS, Experiment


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
    headline = "loss"
    """The column of the `steps` table that the progress line shows."""
    has_unused_parameters = False
    """Set this if some passes leave trainable weights out."""
    needs_whole_weights = False
    """Set this to have sharded weights gathered all at once for a pass, and not block by block."""
    generates = False
    """Set this to get `roll_out` called, and a model with whole weights there and in `evaluate`."""
    may_have_no_signal = False
    """Set this if a tiny gradient means that a step has nothing to learn from, as in GRPO."""
    evaluates_at_start = False
    """Set this to score the model before training too."""
    saves_frozen_weights = True
    """Clear this if `build_model` restores them, as for a pretrained model with an adapter."""
    loads_starting_weights = False
    """Set this if `build_model` itself reads `starting_weights`."""
    buffers_from_data: tuple[str, ...] = ()
    """Names of buffers that `build_model` fills from `info`. `init_from` need not have them."""
    buffers_of_labels: tuple[str, ...] = ()
    """Those of them that `init_from` leaves as they are, since they describe what is predicted."""

    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        self.settings = settings
        """The experiment. `settings.model` holds the task's own keys."""
        self.info = info
        """Facts about the dataset, such as `classes`, `mean` and `std`."""
        self.revisions: dict[str, str] = {}
        """The commit to load of each of `settings.hub_models()`. It is set before any call."""
        self.starting_weights: Path | None = None
        """The safetensors file that `init_from` means. It is set before any call."""
        self.is_restoring = False
        """True if a finished run's weights will replace those that `build_model` gives."""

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

    def review_data(self, splits: dict[str, ShardDataset]) -> None:  # noqa: B027
        """Before training, on one rank: warn of data that will not do, or raise an error."""

    def advise(self, steps: list[dict[str, Any]]) -> str | None:
        """After each step, return a warning if the rows of the `steps` table call for one."""
        return None

    def review_result(self, evaluations: list[dict[str, Any]]) -> list[str]:
        """Return warnings about a finished run, for its record and the report."""
        return []

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer | None:
        """Return an optimizer of your own. Each group has `params`, `lr` and `weight_decay`."""
        return None

    def rate_at_step(self, peak: float, step: int, steps: int) -> float:
        """Return a group's rate at a step, counted from 1. It may depend on nothing else."""
        return self.settings.schedule.rate(peak, step, steps)

    def predict(self, model: nn.Module, batch: Any) -> list[dict[str, Any]]:
        """Return a row with `prediction` for each sample of a batch, for `everyrank predict`."""
        raise StudyError(f"{self.settings.task}: cannot predict. Give the task a method predict.")

    def class_layer(self, model: nn.Module) -> str | None:
        """Name the layer with a row for each class, for `init_from`; '' if the model has none."""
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

    def sample_lengths(self, split: ShardDataset, positions: Positions) -> Positions:
        """Return the lengths of these samples, which `rows` gets."""
        return split.index["length"][positions].astype("int64")

    def rows(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        """Lay out the samples of an epoch as rows."""
        return WholeSamples(order, lengths)

    def prepare(self, rows: list[Row], training: bool) -> Any:
        """Turn the rows of a micro-batch into a batch."""
        return self.make_batch([row[0].sample for row in rows], training)

    def tensor_parallel_plan(self) -> dict[str, Any]:
        """Return torch's `ParallelStyle` for each submodule to split, for `parallelize_module`."""
        return {}

    @staticmethod
    def panels(run: FinishedRun) -> list[Panel]:
        """Return figures, pictures or tables for the run's part of the report."""
        return []

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write `model.safetensors`, and whatever else it takes to use the model."""
        save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})


def as_loss(value: Tensor | Loss) -> Loss:
    return value if isinstance(value, Loss) else Loss(value)
