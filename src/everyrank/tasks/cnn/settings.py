"""The keys and defaults of `task: cnn`."""

from everyrank.settings import Probability, Settings
from everyrank.tasks.settings import Experiment


class CnnModel(Settings):
    """`model` for `cnn`."""

    architecture: str | None = None
    """A torchvision classifier such as `resnet18`, in place of the small built-in network."""
    dropout: tuple[Probability, Probability] = (0.5, 0.3)
    """Before the first and the second linear layer."""


class Cnn(Experiment):
    trials = "everyrank.tasks.cnn.trials:trials"
    implementation = "everyrank.tasks.cnn.task:CnnTask"
    panels = "everyrank.tasks.cnn.panels:panels"
    dataset_kind = "images"
    task_defaults = {"optimizer": {"weight_decay": 1e-4}}

    model: CnnModel = CnnModel()

    def libraries(self) -> list[str]:
        return ["torchvision"]
