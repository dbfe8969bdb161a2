"""Stands in for Lightning's Trainer around a LightningModule, and refuses what it would skip."""

import sys
from typing import Any

from torch import nn

from everyrank.tasks.base import Task
from everyrank.utils.errors import StudyError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_CALLED = {"training_step", "validation_step", "test_step", "predict_step", "configure_optimizers"}
_OF_DATA = {"prepare_data", "setup", "teardown"}


def lightning_base(kind: Any) -> type | None:
    """Return the LightningModule class that this one derives from, without importing any."""
    bases = (getattr(sys.modules.get(name), "LightningModule", None) for name in _PACKAGES)
    return next((b for b in bases if b and isinstance(kind, type) and issubclass(kind, b)), None)


def refuse_other_hooks(kind: type, name: str) -> None:
    base = lightning_base(kind)
    assert base
    hooks = {hook for hook in dir(base) if not (hook.startswith("_") or hasattr(nn.Module, hook))}
    own = {hook for cls in kind.__mro__ if cls not in base.__mro__ for hook in vars(cls)}
    if lacking := [hook for hook in ("training_step", "configure_optimizers") if hook not in own]:
        raise StudyError(f"{name}: add the methods {', '.join(lacking)}")
    if skipped := sorted(own & hooks - _CALLED):
        is_of_data = any(hook in _OF_DATA or hook.endswith("_dataloader") for hook in skipped)
        data = "The study's dataset gives the batches. " * is_of_data
        metrics = "Log a metric object in the step, as in self.log_dict(self.metrics). "
        advice = data + metrics * any(hook.endswith("epoch_end") for hook in skipped)
        raise StudyError(
            f"{name}: everyrank would not call {', '.join(skipped)}. {advice}Remove these hooks, "
            f"or write an everyrank.Task. It calls {', '.join(sorted(_CALLED))}."
        )


class NotOffered(StudyError, AttributeError):
    """Also an AttributeError, since Lightning asks its Trainer with `getattr` and a default."""


class TrainerFacts:
    """`self.trainer`, as of a Trainer on one device."""

    logger, loggers, sanity_checking = None, (), False
    global_rank = local_rank = 0
    world_size = num_devices = accumulate_grad_batches = 1
    is_global_zero = True

    def __init__(self, task: Task) -> None:
        self._state, self._name = task.run_state, task.settings.task
        self.max_epochs, self.max_steps = task.settings.epochs, task.settings.steps or -1
        self.is_training = False

    @property
    def estimated_stepping_batches(self) -> int:
        return self._state.steps

    @property
    def num_training_batches(self) -> int:
        return self._state.steps_per_epoch

    @property
    def global_step(self) -> int:
        """The updates made so far."""
        return max(0, self._state.step - self.is_training)

    @property
    def current_epoch(self) -> int:
        return max(0, self._state.step - 1) // self._state.steps_per_epoch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotOffered(f"{self._name}: everyrank has no trainer.{name}. Do without it.")
