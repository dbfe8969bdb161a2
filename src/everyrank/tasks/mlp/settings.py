"""The keys and defaults of `task: mlp`."""

from typing import Literal

from everyrank.tasks.settings import Experiment
from everyrank.utils.settings import Count, Settings


class MlpModel(Settings):
    """`model` for `mlp`."""

    inputs: Count | None = None
    """By default the table's feature columns, which it has to equal."""
    hidden: Count = 32
    """Units between the two layers."""
    outputs: Count | None = None
    """By default 1 for a number or two classes (binary cross-entropy), else one for each class."""
    activation: Literal["none", "relu", "gelu", "tanh"] = "relu"
    """Between the two layers."""


class Mlp(Experiment):
    trials = "everyrank.tasks.mlp.trials:trials"
    implementation = "everyrank.tasks.mlp.task:MlpTask"
    has_known_sizes = True
    dataset_kind = "table"
    task_defaults = {"epochs": 20, "optimizer": {"lr": 0.01}}  # A small table has few steps.

    model: MlpModel = MlpModel()

    def sizes_to_split(self) -> dict[str, int]:
        return {"hidden": self.model.hidden}
