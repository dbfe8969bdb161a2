"""Builds a run's model with its first weights: for training, and again for each check."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from everyrank.errors import StudyError
from everyrank.exact.seeding import seed_everything
from everyrank.tasks.base import Task
from everyrank.tasks.objective import Objective
from everyrank.training.batches import Timetable, prepare
from everyrank.training.warm_start import warm_start_task


@dataclass
class ModelMaker:
    task: Task
    timetable: Timetable
    device: torch.device
    precision: str
    starting_weights: Path | None
    init_report: dict[str, list[str]] = field(default_factory=dict)
    """What `init_from` loaded and left out."""

    def __call__(self) -> Objective:
        return self.on_cpu().to(self.device)

    def on_cpu(self) -> Objective:
        task = self.task
        seed_everything(task.settings.seed, "first weights")
        model = task.build_model()
        if _lazy_names(model):
            self._give_shapes(model)
        if self.starting_weights and not task.loads_starting_weights:
            self.init_report = warm_start_task(task, model)
        return Objective(task, model, self.device, self.precision == "bf16").train()

    @torch.no_grad()
    def _give_shapes(self, model: nn.Module) -> None:
        """Lazy modules make their weights in a first pass, which here moves no buffer."""
        _, batch = prepare(self.task, self.timetable.split, self.timetable.step(1), slot=0)
        modes = {module: module.training for module in model.modules()}
        seed_everything(self.task.settings.seed, "lazy weights")
        self.task.loss(model.eval(), batch)
        for module, training in modes.items():
            module.training = training
        if unused := _lazy_names(model):
            raise StudyError(
                f"{self.task.settings.task}: the first batch does not reach the lazy weights "
                f"{', '.join(unused)}. Give those layers their sizes in build_model."
            )


def _lazy_names(model: nn.Module) -> list[str]:
    named = (*model.named_parameters(), *model.named_buffers())
    return [name for name, tensor in named if is_lazy(tensor)]
