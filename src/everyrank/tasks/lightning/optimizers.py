"""Reads what `configure_optimizers` returns, and steps its schedulers as Lightning does."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from everyrank.tasks.lightning.logging import metric_name
from everyrank.utils.errors import StudyError


@dataclass
class Scheduled:
    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    name: str | None = None

    def after_step(self, step: int, epoch_ended: int | None, scores: dict[str, Any]) -> None:
        count = step if self.interval == "step" else epoch_ended
        if count is None or count % self.frequency:
            return
        arguments = []
        if isinstance(self.scheduler, ReduceLROnPlateau):
            name = f"validation_{metric_name(self.monitor or '')}"
            if name not in scores or not str(self.monitor).startswith("val"):
                raise StudyError(
                    f"ReduceLROnPlateau: step {step} has no validation score '{self.monitor}'. "
                    "Monitor one that validation_step logs, and remove evaluate_every."
                )
            arguments = [scores[name]]
        with warnings.catch_warnings():  # A resumed run replays the steps without any update.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self.scheduler.step(*arguments)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def read_configured(given: Any, task: str) -> tuple[Optimizer, list[Scheduled]]:
    entries, schedulers, shared = _listed(given), [], {}
    if len(entries) == 2 and isinstance(entries[0], list):
        entries, schedulers = entries[0], _listed(entries[1])
    if len(entries) == 1 and isinstance(config := entries[0], dict):
        entries, schedulers = [config.get("optimizer")], _listed(config.get("lr_scheduler", []))
        shared = {"monitor": config["monitor"]} if "monitor" in config else {}
    if len(entries) != 1 or not isinstance(entries[0], Optimizer):
        raise StudyError(
            f"{task}: configure_optimizers has to return one optimizer. For several, write an "
            "everyrank.Task with phases."
        )
    configs = (
        shared | (own if isinstance(own, dict) else {"scheduler": own}) for own in schedulers
    )
    return entries[0], [
        Scheduled(**{key: value for key, value in own.items() if key != "reduce_on_plateau"})
        for own in configs
    ]
