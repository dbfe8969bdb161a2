"""The settings of the optimizer, the learning-rate schedule and early stopping."""

import math
from typing import Any, Literal, Self

from pydantic import model_validator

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


class ParameterGroup(Settings):
    """Weights with a learning rate or a weight decay of their own."""

    match: Patterns
    """A pattern of weights' names, such as `network.fc.*`, or a list of them."""
    lr: Positive | None = None
    """Their peak learning rate; by default the optimizer's."""
    weight_decay: NonNegative | None = None
    """Their decay, biases included; by default the optimizer's."""


class Optimizer(Settings):
    """The update rule."""

    name: Literal["adam", "adamw", "sgd"] = "adam"
    """`adamw` applies no weight decay to biases and normalisation weights."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """L2 penalty, or decoupled decay under `adamw`."""
    betas: tuple[Probability, Probability] = (0.9, 0.999)
    """For `adam` and `adamw`."""
    eps: Positive = 1e-8
    """For `adam` and `adamw`."""
    momentum: Probability = 0.0
    """For `sgd`."""
    groups: tuple[ParameterGroup, ...] = ()
    """A weight belongs to the first group that matches it."""


class Schedule(Settings):
    """How the learning rate changes."""

    name: Literal["constant", "cosine", "linear", "step"] = "constant"
    """What follows the warm-up."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises to its peak."""
    final_share: Share = 0.1
    """The share of the peak at which `cosine` and `linear` end."""
    every: Count | None = None
    """For `step`: steps between two drops of the learning rate; by default a third of the run."""
    factor: Share = 0.1
    """For `step`: what each drop multiplies the learning rate by."""

    @model_validator(mode="after")
    def _drops_are_meant(self) -> Self:
        if self.every and self.name != "step":
            raise ValueError(f"every has no effect on {self.name}; add name: step")
        return self

    def rate(self, peak: float, step: int, steps: int) -> float:
        """Return the learning rate of a step, counted from 1."""
        if step <= self.warmup_steps:
            return peak * step / self.warmup_steps
        if self.name == "constant":
            return peak
        if self.name == "step":
            return peak * self.factor ** ((step - 1) // (self.every or math.ceil(steps / 3)))
        done = (step - self.warmup_steps) / (steps - self.warmup_steps)
        rest = 1 - done if self.name == "linear" else (1 + math.cos(math.pi * done)) / 2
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
