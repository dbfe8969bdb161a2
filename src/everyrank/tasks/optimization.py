"""The settings of the optimizer, the learning-rate schedule and early stopping."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import model_validator

from everyrank.utils.marks import FixedForRun, NotInKey
from everyrank.utils.settings import (
    Count,
    NonNegative,
    Patterns,
    Positive,
    Probability,
    Settings,
    Share,
    Whole,
)
from everyrank.utils.user_code import is_user_code


class ParameterGroup(Settings):
    """Weights with a learning rate or a weight decay of their own."""

    match: Patterns
    """A pattern of weights' names, such as `network.fc.*`, or a list of them."""
    lr: Positive | None = None
    """Their peak learning rate; by default the optimizer's."""
    weight_decay: NonNegative | None = None
    """Their decay, biases included; by default the optimizer's."""


class OptimizerSpec(NamedTuple):
    keys: tuple[str, ...]
    """Those of `_SPECIFIC_KEYS` that it reads."""
    state: tuple[str, ...]
    """torch's names for its state of each weight, which ZeRO creates beforehand as zeros."""


_SPECIFIC_KEYS = ("betas", "eps", "momentum")
_ADAM = OptimizerSpec(("betas", "eps"), ("exp_avg", "exp_avg_sq", "step"))
# All but Muon are elementwise, so a strategy may give them a part of a weight.
OPTIMIZERS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "muon": OptimizerSpec(_SPECIFIC_KEYS, ()),
    "sgd": OptimizerSpec(("momentum",), ("momentum_buffer",)),
}


def _unused(when: Callable[[Any], bool]) -> NotInKey:
    """A custom task's optimizer or schedule may read any key."""
    return NotInKey(lambda experiment: not is_user_code(experiment.task) and when(experiment))


def _if_unread(key: str) -> NotInKey:
    return _unused(lambda experiment: key in experiment.optimizer.unused_keys())


class Optimizer(Settings):
    """The optimizer's settings. `strategies/optimizers.py` builds it."""

    name: Annotated[Literal["adam", "adamw", "muon", "sgd"], FixedForRun()] = "adam"
    """`adamw` decays no biases or norms. `muon` updates hidden matrices, and `adamw` the rest."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """L2 penalty, or decoupled decay under `adamw`."""
    betas: Annotated[tuple[Probability, Probability], _if_unread("betas")] = (0.9, 0.999)
    """For `adam` and `adamw`."""
    eps: Annotated[Positive, _if_unread("eps")] = 1e-8
    """For `adam` and `adamw`."""
    momentum: Annotated[Probability, _if_unread("momentum")] = 0.0
    """For `sgd`, and for `muon`, where it is 0.95 by default."""
    groups: tuple[ParameterGroup, ...] = ()
    """A weight belongs to the first group that matches it."""

    @model_validator(mode="before")
    @classmethod
    def _muon_has_momentum(cls, given: Any) -> Any:
        is_muon = isinstance(given, dict) and given.get("name") == "muon"
        return {"momentum": 0.95} | given if is_muon else given

    def unused_keys(self) -> list[str]:
        return [key for key in _SPECIFIC_KEYS if key not in OPTIMIZERS[self.name].keys]

    def state_keys(self) -> list[str]:
        return [
            key for key in OPTIMIZERS[self.name].state if key != "momentum_buffer" or self.momentum
        ]


_WITHOUT_DECAY = ("constant", "plateau", "step")


class Schedule(Settings):
    """How the learning rate changes."""

    name: Literal["constant", "cosine", "linear", "plateau", "step", "wsd"] = "constant"
    """What follows the warm-up. `plateau` drops the rate when `best_by` stops getting better."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises to its peak."""
    final_share: Annotated[Share, _unused(lambda e: e.schedule.name in _WITHOUT_DECAY)] = 0.1
    """The share of the peak at which `cosine`, `linear` and `wsd` end."""
    every: Count | None = None
    """For `step`: steps between two drops of the learning rate; by default a third of the run."""
    factor: Annotated[Share, _unused(lambda e: e.schedule.name not in ("step", "plateau"))] = 0.1
    """For `step` and `plateau`: what each drop multiplies the learning rate by."""
    patience: Annotated[Whole, NotInKey(lambda e: e.schedule.name != "plateau")] = 2
    """For `plateau`: evaluations in a row without a gain that pass before a drop."""
    decay_steps: Count | None = None
    """For `wsd`: the last steps, over which it falls linearly; by default a tenth of the run."""

    @model_validator(mode="after")
    def _drops_are_meant(self) -> Self:
        if self.every and self.name != "step":
            raise ValueError(f"every has no effect on {self.name}; add name: step")
        if self.decay_steps and self.name != "wsd":
            raise ValueError(f"decay_steps has no effect on {self.name}; add name: wsd")
        return self

    def stable_until(self, steps: int) -> int:
        """Return the last step up to which a longer run has the same learning rates."""
        if self.name == "wsd":
            decay_steps = self.decay_steps or math.ceil(steps / 10)
            return min(steps, max(self.warmup_steps, steps - decay_steps))
        return steps if self.name == "constant" else 0

    def rate(self, peak: float, step: int, steps: int) -> float:
        """Return the learning rate of a step, counted from 1."""
        if step <= self.warmup_steps:
            return peak * step / self.warmup_steps
        if step <= (stable := self.stable_until(steps)) or self.name == "plateau":
            return peak
        if self.name == "step":
            return peak * self.factor ** ((step - 1) // (self.every or math.ceil(steps / 3)))
        start = max(stable, self.warmup_steps)
        done = (step - start) / (steps - start)
        rest = (1 + math.cos(math.pi * done)) / 2 if self.name == "cosine" else 1 - done
        return peak * (self.final_share + (1 - self.final_share) * rest)


class EarlyStopping(Settings):
    """Ends a run once `best_by` has stopped getting better."""

    patience: Count = 3
    """Evaluations in a row without a gain."""
    min_delta: NonNegative = 0.0
    """A gain has to be larger than this to count."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_the_patience(cls, given: Any) -> Any:
        return {"patience": given} if type(given) is int else given
