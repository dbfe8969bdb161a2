"""Subclasses of `Task` with the hooks that only some tasks need. A task may derive from several."""

from typing import Any

from torch import Tensor, nn

from everyrank.core.rows import Positions, Rows, WholeSamples
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Row, Task


class PackedTask(Task):
    """A task that cuts samples into rows of tokens, or packs several samples into one row."""

    unit = "samples"
    """What a sample's length is counted in."""

    def sample_lengths(self, split: ShardDataset, positions: Positions) -> Positions:
        """Return the lengths of these samples, which `rows` gets."""
        return split.index["length"][positions].astype("int64")

    def rows(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        """Lay out the samples of an epoch as rows."""
        return WholeSamples(order, lengths)

    def rows_of_split(self, split: ShardDataset, order: Positions, training: bool) -> Rows:
        """Override this in place of `rows` if a mixture's datasets differ in their layout."""
        return self.rows(order, self.sample_lengths(split, order), training)

    def prepare(self, rows: list[Row], training: bool) -> Any:
        """Turn the rows of a micro-batch into a batch."""
        return self.make_batch([row[0].sample for row in rows], training)

    def targets(self, batch: Any) -> Tensor | None:
        """Return the tokens that the loss is on, if it is their cross-entropy, for its baseline."""
        return None


class RolloutTask(Task):
    """A task that samples from the current model to make its training batches, as GRPO does."""

    generates = True
    """Whether `roll_out` is called. It and `evaluate` then get a model with unsharded weights."""
    headline = "loss"
    """The column of the `steps` table that the progress line shows."""
    may_have_no_signal = False
    """Set this if a tiny gradient means that a step has nothing to learn from."""

    def roll_out(self, model: nn.Module, batch: Any, step: int) -> Any:
        """Complete a training batch with the current model's help, without gradients."""
        return batch

    def advise(self, steps: list[dict[str, Any]]) -> str | None:
        """After each step, return a warning if the rows of the `steps` table call for one."""
        return None


class FineTuningTask(Task):
    """A task with a say in how it starts from pretrained weights, or from `init_from`."""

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

    def class_layer(self, model: nn.Module) -> str | None:
        """Name the layer with a row for each class, for `init_from`; '' if the model has none."""
        return None


class ScheduledTask(Task):
    """A task whose own scheduler sets the learning rates of the optimizer that it has built."""

    def after_step(self, step: int, ends_epoch: bool, scores: dict[str, Any]) -> None:
        """`scores` are the step's evaluation, if any. A resumed run replays earlier steps."""


def collate_rows(task: Task, rows: list[Row], training: bool) -> Any:
    if isinstance(task, PackedTask):
        return task.prepare(rows, training)
    return task.make_batch([row[0].sample for row in rows], training)


def length_unit(task: Task) -> str:
    return task.unit if isinstance(task, PackedTask) else "samples"


def generates(task: Task) -> bool:
    return isinstance(task, RolloutTask) and task.generates


def may_have_no_signal(task: Task) -> bool:
    return isinstance(task, RolloutTask) and task.may_have_no_signal


def saves_frozen_weights(task: Task) -> bool:
    return not isinstance(task, FineTuningTask) or task.saves_frozen_weights


def loads_starting_weights(task: Task) -> bool:
    return isinstance(task, FineTuningTask) and task.loads_starting_weights
