"""`self.log` of a LightningModule, for numbers and for torchmetrics' metrics."""

import copy
import re
import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torchmetrics import Metric

from everyrank.core.metrics import Mean
from everyrank.utils.errors import StudyError

_SPLIT = "(train|training|val|valid|validation|test)"
_OF_A_SPLIT = re.compile(rf"^{_SPLIT}[_/ ]|[_/ ]{_SPLIT}$", re.IGNORECASE)


def metric_name(logged: str) -> str:
    """`val/acc` and `Acc/val` are `accuracy`. The tables put the split's name before it."""
    name = _OF_A_SPLIT.sub("", logged, 1).replace("/", "_")
    return {"acc": "accuracy", "accuracy": "accuracy", "loss": "loss"}.get(name.lower(), name)


class Logged:
    """What one call of a step method logs. Metrics start empty, as no rank sees all batches."""

    def __init__(self, module: nn.Module, rows: int) -> None:
        self._rows = rows
        self.values: dict[str, Any] = {}
        for metric in _parts(module):
            metric.reset()
            metric.distributed_available_fn = _is_alone

    def __call__(
        self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", **options: Any
    ) -> None:
        if reduce_fx not in ("mean", "avg", torch.mean):
            raise StudyError(f"self.log('{name}'): everyrank takes means only. Remove reduce_fx.")
        if not isinstance(value, Metric):
            rows = options.get("batch_size") or self._rows
            value = Mean(torch.as_tensor(value).detach().double() * rows, rows)
        self.values[metric_name(name)] = value

    def for_training(self) -> dict[str, Mean]:
        return {
            name: Mean(own.compute() * self._rows, self._rows) if isinstance(own, Metric) else own
            for name, own in self.values.items()
        }

    def for_evaluation(self, metrics: dict[str, Metric]) -> dict[str, Any]:
        """A metric gives its state, for `merged`. `metrics` gets a copy of each."""
        results = dict(self.values)
        for name, metric in self.values.items():
            if isinstance(metric, Metric):
                if name not in metrics:
                    metrics[name] = copy.deepcopy(metric).cpu()
                results[name] = [[_on_cpu(part.metric_state) for part in _parts(metric)]]
        return results


def _is_alone() -> bool:
    return False


def _parts(module: nn.Module) -> list[Metric]:
    """A metric may wrap others."""
    return [part for part in module.modules() if isinstance(part, Metric)]


def _on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    return tree_map(lambda tensor: tensor.cpu().clone(), state)


def _merge(metric: Metric, states: Sequence[dict[str, Any]]) -> None:
    """Reduce the states as if each came from a rank. `merge_state` refuses many metrics."""
    gathered = []
    for place, (name, like) in enumerate(states[0].items()):
        own, is_list = [state[name] for state in states], isinstance(like, list)
        gathered.append(list(chain(*own)) if is_list else own)
        stand_in = torch.tensor([place])  # `sync` tells its function no state's name.
        setattr(metric, name, [stand_in] if is_list else stand_in)
    metric.sync(lambda place, group: gathered[place], distributed_available=lambda: True)
    reduced = metric.metric_state
    metric.unsync()
    for name, value in reduced.items():
        setattr(metric, name, value)


def merged(metric: Metric, batches: list[list[dict[str, Any]]]) -> Any:
    """Return a metric of the whole split, from the states that its parts had in each batch."""
    metric = copy.deepcopy(metric)
    for part, states in zip(_parts(metric), zip(*batches, strict=True), strict=True):
        _merge(part, states)
    with warnings.catch_warnings():  # It has had no `update`, only states.
        warnings.filterwarnings("ignore", ".*before the ``update`` method")
        return metric.compute()
