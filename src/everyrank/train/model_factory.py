"""Builds a run's model with its initial weights: for training, and again for each check."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from everyrank.core.buffers import known_caches, saved_buffers
from everyrank.core.seeding import seed_everything
from everyrank.strategies.base import Strategy
from everyrank.tasks.base import Task, each_phase
from everyrank.tasks.specialized import generates, loads_starting_weights
from everyrank.tasks.train_module import TrainModule
from everyrank.train.batches import BatchSampler, prepare, to_device
from everyrank.train.init_from import warm_start_task
from everyrank.train.uses import build_model
from everyrank.utils.errors import StudyError


@dataclass
class ModelFactory:
    task: Task
    sampler: BatchSampler
    device: torch.device
    precision: str
    starting_weights: Path | None
    init_report: dict[str, list[str]] = field(default_factory=dict)
    """What `init_from` loaded and left out."""

    def __post_init__(self) -> None:
        self.task.run_state.first_model = lambda: self.on_cpu().model

    def __call__(self) -> TrainModule:
        return self.on_cpu().to(self.device)

    def on_cpu(self) -> TrainModule:
        task = self.task
        seed_everything(task.settings.seed, "first weights")
        model = build_model(task)
        if _lazy_names(model):
            self._give_shapes(model)
        if self.starting_weights and not loads_starting_weights(task):
            self.init_report = warm_start_task(task, model)
        return TrainModule(task, model, self.device, self.precision == "bf16").train()

    @torch.no_grad()
    def _give_shapes(self, model: nn.Module) -> None:
        """Lazy modules make their weights in a first pass, which here moves no buffer."""
        _, batch = prepare(self.task, self.sampler.split, self.sampler.step(1), 0)
        modes = {module: module.training for module in model.modules()}
        seed_everything(self.task.settings.seed, "lazy weights")
        current = self.task.run_state.phase
        for _ in each_phase(self.task):
            self.task.loss(model.eval(), batch)
        self.task.run_state.phase = current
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


def cache_buffers(strategy: Strategy, sampler: BatchSampler) -> set[str]:
    """Return the buffers to leave alone; none is persistent. Every rank has to call this."""
    model, saved = strategy.model, saved_buffers(strategy.model)
    caches = known_caches(model)
    unsure = {name for name, _ in model.named_buffers()} - saved.keys() - caches
    if unsure and not generates(strategy.train_module.task):
        caches |= strategy.ranks.on_rank_zero(
            lambda: _filled_once(strategy.plain_module(), sampler, unsure)
        )
    return caches


@torch.no_grad()
def _filled_once(spare: TrainModule, sampler: BatchSampler, names: set[str]) -> set[str]:
    """Undo what a pass has written. State is then written again; a cache behind a flag is not."""
    start = {f"model.{name}": spare.model.get_buffer(name).clone() for name in names}
    written = []
    for _ in range(2):
        batch = prepare(spare.task, sampler.split, sampler.step(1), 0)[1]
        seed_everything(spare.task.settings.seed, "caches")
        spare(to_device(batch, next(spare.parameters()).device))
        now = dict(spare.named_buffers())
        written.append({n for n in start if n not in now or not torch.equal(now[n], start[n])})
        spare.set_buffers(start)
    return {name.removeprefix("model.") for name in written[0] - written[1]}
