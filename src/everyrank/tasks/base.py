"""The class that every task, built-in or a user's own, derives from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from everyrank.core.metrics import Mean
from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.shards.stream import collate
from everyrank.tasks.conflicts import slice_count
from everyrank.tasks.finished import FinishedRun
from everyrank.tasks.pretrained_export import save_for_transformers
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.errors import StudyError
from everyrank.utils.panels import Panel

__all__ = ["Loss", "Mean", "Row", "SampleSpan", "Task", "as_loss"]


class Loss(NamedTuple):
    """What `Task.loss` may return in place of a bare tensor, to log metrics too."""

    total: Tensor
    """The loss summed, not averaged, over what `Task.count` counts."""
    metrics: Mapping[str, Any] = MappingProxyType({})
    """Columns of the `steps` table: sums to divide by the step's count, or `Mean`s."""


class SampleSpan(NamedTuple):
    """The part of a sample that a row holds: all of it, unless the task packs tokens."""

    sample: Sample
    start: int
    stop: int


Row = list[SampleSpan]


@dataclass
class RunState:
    """What the loop tells a task."""

    step: int = 0
    phase: str = ""
    steps: int = 1
    steps_per_epoch: int = 1
    split: str = "test"
    """The one that is being evaluated."""
    first_model: Callable[[], nn.Module] | None = None
    """Builds the model with the weights that the run started from."""
    uses: Mapping[str, nn.Module] = field(default_factory=dict)
    model: nn.Module | None = None
    """The one that is trained, if the task is a user's own."""


class _FromRunState:
    """Unlike a property, this gives way to a task's own attribute of that name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: "Task | None", owner: type) -> Any:
        return self if task is None else getattr(task.run_state, self._name)


class Task(ABC):
    """Write `build_model` and `loss`; the rest has defaults.

    Draw random numbers from the global generators of torch, NumPy or `random`. They are seeded
    before every call, which keeps the result the same on any number of ranks.

    `PackedTask`, `RolloutTask` and `FineTuningTask` have the hooks that only some tasks need.
    """

    buffer_reductions: Mapping[str, str] = MappingProxyType({})
    """For patterns of buffers' names: `sum`, `max`, `min` or `mean`, over the micro-batches."""
    has_unused_parameters = False
    """Set this if some forward passes leave trainable weights out."""
    needs_whole_weights = False
    """Set this to have sharded weights all-gathered at once, and not block by block."""

    phases: Mapping[str, Sequence[str]] = MappingProxyType({})
    """Several updates in a step, in order, each with the patterns of its weights' names."""
    phase = _FromRunState()
    """The name of the phase that `loss` or `build_optimizer` is called for."""
    step = _FromRunState()
    """The number of the step, from 1. In an evaluation, that of the last one."""
    uses = _FromRunState()
    """The frozen models that the experiment's `uses` names, on the device."""

    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        self.run_state = RunState(phase=next(iter(self.phases), ""))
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

    def open_split(self, folder: Path) -> ShardDataset:
        """Open one split of a dataset, for training or its evaluations."""
        return ShardDataset(folder, self.settings.cache_mb)

    def review_data(self, splits: dict[str, ShardDataset]) -> None:  # noqa: B027
        """Before training, on one rank, for each dataset: warn of unfit data, or raise an error."""

    def review_result(self, evaluations: list[dict[str, Any]]) -> list[str]:
        """Return warnings about a finished run, given its evaluations up to the chosen weights."""
        return []

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer | None:
        """Return an optimizer of your own. Each group has `params`, `lr` and `weight_decay`."""
        return None

    def lr_at_step(self, peak: float, step: int, steps: int) -> float:
        """Return a group's learning rate at a step, from 1. It may depend on nothing else."""
        return self.settings.schedule.rate(peak, step, steps)

    def predict(self, model: nn.Module, batch: Any) -> list[dict[str, Any]]:
        """Return a row with `prediction` for each sample of a batch, for `everyrank predict`."""
        raise StudyError(f"{self.settings.task}: cannot predict. Give the task a method predict.")

    def count(self, batch: Any, rows: int) -> int:
        """Return how many terms the loss of a batch of `rows` rows adds up."""
        return rows

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return sums or `Mean`s, whose averages become `test_<name>`.

        Lists are joined, and tensors of several entries summed, for `summarise`. `Predictions`
        serve the `metrics` of the whole set.
        """
        results: dict[str, Any] = {}
        for phase in each_phase(self):
            loss, prefix = as_loss(self.loss(model, batch)), phase and f"{phase}_"
            results |= {prefix + k: v for k, v in {"loss": loss.total, **loss.metrics}.items()}
        if self.phases:
            results["loss"] = sum(results[f"{phase}_loss"] for phase in self.phases)
        return results

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        """Derive more from one evaluation's means and joined lists. JSON has to hold the result."""
        return results

    def tensor_parallel_plan(self) -> dict[str, Any]:
        """Return torch's `ParallelStyle` for each submodule to split, for `parallelize_module`."""
        return {}

    def slice_count(self) -> int | None:
        """Return `tensor_slices` as a number."""
        if (
            not (sizes := self.settings.sizes_to_split() or {})
            and self.settings.tensor_slices == "auto"
        ):
            raise StudyError(
                f"{self.settings.task}: has no known sizes. Give tensor_slices a number."
            )
        return slice_count(self.settings, sizes)

    @staticmethod
    def panels(run: FinishedRun) -> list[Panel]:
        """Return figures, pictures or tables for the run's part of the report."""
        return []

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write `model.safetensors`, and whatever else it takes to use the model."""
        weights = save_for_transformers(self.run_state.model, weights, folder)
        save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})


def as_loss(value: Tensor | Loss) -> Loss:
    return value if isinstance(value, Loss) else Loss(value)


def each_phase(task: Task, first: int = 0) -> Iterator[str]:
    """Make each phase the task's current one. A task without phases has one without a name."""
    for phase in [*(task.phases or [""])][first:]:
        task.run_state.phase = phase
        yield phase


def pass_name(task: Task) -> str:
    """Return the part of a pass's seed that gives each phase its own random draws."""
    return f"loss of {task.run_state.phase}" if task.phases else "loss"
