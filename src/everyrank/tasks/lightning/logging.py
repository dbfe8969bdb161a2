"""`self.log` of a LightningModule, for numbers and for torchmetrics' metrics."""

import copy
import re
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torchmetrics import Metric

from everyrank.core.metrics import Mean
from everyrank.utils.errors import StudyError

_OF_A_SPLIT = re.compile(r"^(train|training|val|valid|validation|test)[_/ ]")


def metric_name(logged: str) -> str:
    """`val/acc` is `accuracy`. The tables put the split's name before it."""
    name = _OF_A_SPLIT.sub("", logged).replace("/", "_")
    return "accuracy" if name == "acc" else name


class Logged:
    """What one call of a step method logs. Metrics start empty, as no rank sees all batches."""

    def __init__(self, module: nn.Module, rows: int) -> None:
        self._rows = rows
        self.values: dict[str, Any] = {}
        for metric in module.modules():
            if isinstance(metric, Metric):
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
                results[name] = [tree_map(lambda state: state.cpu().clone(), metric.metric_state)]
        return results


def _is_alone() -> bool:
    return False


def merged(metric: Metric, states: list[dict[str, Any]]) -> Any:
    """Return a metric of the whole split, from the states of its batches."""
    metric.reset()
    for state in states:
        metric.merge_state(state)
    with warnings.catch_warnings():  # It has had no `update`, only states.
        warnings.filterwarnings("ignore", ".*before the ``update`` method")
        return metric.compute()
