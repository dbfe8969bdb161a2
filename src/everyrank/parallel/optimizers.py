"""The optimizer and its learning rate."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from everyrank.tasks.settings import Experiment, Optimizer


def build_optimizer(parameters: Iterable[nn.Parameter], given: Optimizer) -> torch.optim.Optimizer:
    # One kernel updates a whole group, so a group's tensors have to share a device mesh.
    grouped: dict[Any, list[nn.Parameter]] = defaultdict(list)
    for parameter in parameters:
        spared = given.name == "adamw" and parameter.ndim < 2
        decay = 0.0 if spared else given.weight_decay
        grouped[decay, getattr(parameter, "device_mesh", None)].append(parameter)
    groups = [{"params": members, "weight_decay": key[0]} for key, members in grouped.items()]
    if given.name == "sgd":
        return torch.optim.SGD(groups, lr=given.lr, momentum=given.momentum)
    kind = torch.optim.AdamW if given.name == "adamw" else torch.optim.Adam
    fused = not any(p.is_complex() for members in grouped.values() for p in members)
    return kind(groups, lr=given.lr, betas=given.betas, eps=given.eps, fused=fused)


def learning_rate(settings: Experiment, step: int, steps: int) -> float:
    """Return the rate of a step, counted from 1."""
    peak, schedule = settings.optimizer.lr, settings.schedule
    if step <= schedule.warmup_steps:
        return peak * step / schedule.warmup_steps
    if schedule.name == "constant":
        return peak
    done = (step - schedule.warmup_steps) / (steps - schedule.warmup_steps)
    rest = (1 + math.cos(math.pi * done)) / 2
    return peak * (schedule.final_share + (1 - schedule.final_share) * rest)
