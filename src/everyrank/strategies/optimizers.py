"""Builds the optimizer, and saves the part of its state that is not tensors."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from everyrank.strategies.muon import MuonWithAdamW
from everyrank.tasks.embedding import EmbeddingTask
from everyrank.tasks.optimization import Optimizer, ParameterGroup
from everyrank.tasks.patterns import matching
from everyrank.tasks.train_module import TrainModule
from everyrank.utils.errors import StudyError, describe
from everyrank.utils.storage import Record


def _groups_by_name(model: nn.Module, given: Optimizer) -> dict[str, ParameterGroup]:
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    chosen: dict[str, ParameterGroup] = {}
    for group in given.groups:
        names = matching(model, group.match, "optimizer.groups") & trained - chosen.keys()
        if not names:
            raise StudyError(
                f"optimizer.groups: all that {', '.join(group.match)} matches is frozen, or "
                "belongs to an earlier group. Remove the group, or put it first."
            )
        chosen |= dict.fromkeys(names, group)
    return chosen


def parameter_groups(
    train_module: TrainModule, updated: Mapping[str, Tensor], hidden: set[str]
) -> list[dict[str, Any]]:
    """`hidden` has the names of the weights that Muon updates."""
    given = train_module.task.settings.optimizer
    chosen = _groups_by_name(train_module.model, given)
    # One kernel updates a whole group, so a group's tensors have to share a device mesh.
    grouped: dict[Any, list[Tensor]] = defaultdict(list)
    for name, parameter in updated.items():
        spared = given.name in ("adamw", "muon") and parameter.ndim < 2
        rate, decay = given.lr, 0.0 if spared else given.weight_decay
        if own := chosen.get(name):
            rate, decay = own.lr or rate, decay if own.weight_decay is None else own.weight_decay
        grouped[rate, decay, getattr(parameter, "device_mesh", None), name in hidden].append(
            parameter
        )
    return [
        {"params": members, "lr": rate, "weight_decay": decay}
        | ({"is_hidden": is_hidden} if hidden else {})
        for (rate, decay, _, is_hidden), members in grouped.items()
    ]


def names_by_phase(train_module: TrainModule, trained: Collection[str]) -> dict[str, set[str]]:
    task = train_module.task
    if not task.phases:
        return {"": set(trained)}
    if isinstance(task, EmbeddingTask) or not task.settings.strategy_spec.can_gather_weights:
        raise StudyError(f"{task.settings.task}: phases go with neither ZeRO nor an EmbeddingTask.")
    found = {
        phase: matching(train_module.model, [own] if isinstance(own, str) else own, "phases")
        & set(trained)
        for phase, own in task.phases.items()
    }
    if idle := [phase for phase, names in found.items() if not names]:
        raise StudyError(f"phases: all weights of {idle[0]} are frozen. Remove the phase.")
    if left := sorted(set(trained).difference(*found.values())):
        raise StudyError(
            f"phases: no phase trains {', '.join(left[:5])}. Add them to one, or freeze them."
        )
    return found


def own_rate_error(task: str) -> StudyError:
    return StudyError(
        f"{task}: sets the optimizer's learning rate, as a scheduler does, and a resumed run could "
        "not repeat that. Return the rate from lr_at_step, or use schedule: {name: plateau}."
    )


def built_in_optimizer(groups: list[dict[str, Any]], given: Optimizer) -> torch.optim.Optimizer:
    if given.name == "sgd":
        return torch.optim.SGD(groups, lr=given.lr, momentum=given.momentum)
    if given.name == "muon":
        return MuonWithAdamW(groups, given)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[given.name]
    fused = not any(p.is_complex() for group in groups for p in group["params"])
    return kind(groups, lr=given.lr, betas=given.betas, eps=given.eps, fused=fused)


def describe_optimizer(optimizer: torch.optim.Optimizer) -> Record:
    """Return its class's name, and the numbers other than 0 that its groups of weights have."""
    values: dict[str, list[Any]] = defaultdict(list)
    for group in optimizer.param_groups:
        for key, value in group.items():
            entries = value if isinstance(value, tuple) else (value,)
            is_plain = all(isinstance(entry, int | float) for entry in entries)
            if is_plain and any(entries) and value not in values[key]:
                values[key].append(value)
    shown = {key: found if found[1:] else found[0] for key, found in values.items()}
    return {"name": type(optimizer).__name__} | shown


class PlainState:
    """What a custom optimizer keeps as Python values, for each weight and for each group."""

    def __init__(self, optimizer: torch.optim.Optimizer, updated: Mapping[str, Tensor]) -> None:
        self._optimizer, self._updated = optimizer, updated
        self._at_first = [dict(group) for group in optimizer.param_groups]

    def save(self) -> Record:
        state = self._optimizer.state
        weights = {
            name: {k: v for k, v in state.get(weight, {}).items() if not isinstance(v, Tensor)}
            for name, weight in self._updated.items()
        }
        groups = [
            {k: v for k, v in group.items() if k != "lr" and (k not in first or v is not first[k])}
            for group, first in zip(self._optimizer.param_groups, self._at_first, strict=True)
        ]
        found = {"weights": {name: own for name, own in weights.items() if own}, "groups": groups}
        try:
            if len(state) > sum(weight in state for weight in self._updated.values()):
                raise TypeError("some of it belongs to no weight")
            return json.loads(json.dumps(found))
        except TypeError as error:
            raise StudyError(
                f"the state of {type(self._optimizer).__name__} cannot be checkpointed "
                f"({describe(error)}). Keep tensors and numbers under each weight in its state."
            ) from error

    def load(self, saved: Record) -> None:
        for name, values in saved.get("weights", {}).items():
            self._optimizer.state[self._updated[name]].update(values)
        # A resumed run may have other groups.
        for group, values in zip(
            self._optimizer.param_groups, saved.get("groups", ()), strict=False
        ):
            group.update(values)
