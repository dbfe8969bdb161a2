"""The optimizer and its learning rate."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from everyrank.tasks.controls import Optimizer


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
