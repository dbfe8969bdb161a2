"""The task that runs a LightningModule's step methods."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.stream import collate
from everyrank.tasks.base import Loss
from everyrank.tasks.classifying import predicted_classes
from everyrank.tasks.lightning.logging import Logged, merged
from everyrank.tasks.lightning.module import TrainerFacts, lightning_base, refuse_other_hooks
from everyrank.tasks.lightning.optimizers import Scheduled, read_configured
from everyrank.tasks.settings import Experiment
from everyrank.tasks.specialized import ScheduledTask
from everyrank.utils.errors import StudyError, describe


def _nested(values: Any) -> Any:
    """Collate a field's dicts and lists too, as `default_collate` does."""
    if not isinstance(values, list):
        return values
    if all(isinstance(value, dict) for value in values):
        return {name: _nested(own) for name, own in collate(values).items()}
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        by_place = [{str(place): own for place, own in enumerate(value)} for value in values]
        return list(_nested(by_place).values())
    return values


def _loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


class LightningTask(ScheduledTask):
    def __init__(self, settings: Experiment, info: dict[str, Any], kind: type) -> None:
        super().__init__(settings, info)
        refuse_other_hooks(kind, settings.task)
        for key in ("optimizer", "schedule"):
            if getattr(settings, key) != Experiment.model_fields[key].default:
                raise StudyError(
                    f"{settings.task}: has configure_optimizers, so {key} would have no effect. "
                    "Remove it, and pass the module its learning rate under model."
                )
        if settings.metrics:
            raise StudyError(
                f"{settings.task}: a LightningModule gives no predictions to score. Remove "
                "metrics, and pass a metric of torchmetrics to self.log in validation_step."
            )
        self._kind, self._trainer = kind, TrainerFacts(self)
        self._schedulers: list[Scheduled] = []
        self._metrics: dict[str, Any] = {}

    def build_model(self) -> nn.Module:
        try:
            module = self._kind(**self.settings.model)
        except TypeError as error:
            raise StudyError(
                f"{self.settings.task}: {describe(error)}. The keys under model are its arguments."
            ) from error
        if not module.automatic_optimization:
            raise StudyError(
                f"{self.settings.task}: sets automatic_optimization = False. For several updates "
                "in a step, write an everyrank.Task with phases."
            )
        module.trainer = self._trainer
        return module

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        module: Any = self.run_state.model
        optimizer, self._schedulers = read_configured(
            module.configure_optimizers(), self.settings.task
        )
        return optimizer

    def after_step(self, step: int, ends_epoch: bool, scores: dict[str, Any]) -> None:
        epoch_ended = step // self.run_state.steps_per_epoch if ends_epoch else None
        for scheduled in self._schedulers:
            scheduled.after_step(step, epoch_ended, scores)

    def make_batch(self, samples: list[Sample], training: bool) -> tuple[Any, int]:
        """Return what a DataLoader would make of the same items, and their number."""
        fields = super().make_batch(samples, training)
        fields = {name: _nested(own) for name, own in fields.items() if not name.startswith("__")}
        label = [fields["label"]] if "label" in fields else []
        if all(map(str.isdigit, fields)):
            entries = [fields[str(place)] for place in range(len(fields))]
        elif "columns" in self.info and "features" in fields:
            entries = [fields["features"], *label]
        elif {"shape", "mean", "std"} <= self.info.keys() and "image" in fields:
            entries = [fields["image"].permute(0, 3, 1, 2).contiguous() / 255, *label]
        else:
            entries = [fields]
        return entries if entries[1:] else entries[0], len(samples)

    def _call(self, module: Any, method: str, batch: tuple[Any, int]) -> tuple[Any, Logged]:
        """Return what a step method returns, and what it has logged."""
        given, rows = batch
        if module.device != (device := next(module.parameters()).device):
            module.to(device)  # Only its own `to` tells it where it is.
        module.log = logged = Logged(module, rows)
        self._trainer.is_training = module.training
        index = (self.step - 1) % self.run_state.steps_per_epoch if module.training else 0
        step = getattr(module, method)
        output = step(given, index) if len(signature(step).parameters) > 1 else step(given)
        return output, logged

    def loss(self, model: nn.Module, batch: tuple[Any, int]) -> Loss:
        output, logged = self._call(model, "training_step", batch)
        if (loss := _loss_in(output)) is None:
            raise StudyError(f"{self.settings.task}: training_step has to return its mean loss.")
        metrics = logged.for_training()
        metrics.pop("loss", None)
        return Loss(loss.reshape(()) * batch[1], metrics)

    def evaluate(self, model: nn.Module, batch: tuple[Any, int]) -> dict[str, Any]:
        wanted = ["validation_step", "test_step"][
            :: 1 if self.run_state.split == "validation" else -1
        ]
        base = lightning_base(self._kind)
        own = (name for name in wanted if getattr(self._kind, name) is not getattr(base, name))
        method = next(own, "training_step")
        output, logged = self._call(model, method, batch)
        if method != "training_step" and not isinstance(output, Mapping):
            output = None  # A bare number may as well be an accuracy.
            if not logged.values:
                output, logged = self._call(model, "training_step", batch)
        found = {} if (loss := _loss_in(output)) is None else {"loss": loss * batch[1]}
        return found | logged.for_evaluation(self._metrics)

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        states = {name: own for name, own in results.items() if isinstance(own, list)}
        return results | {name: merged(self._metrics[name], own) for name, own in states.items()}

    def predict(self, model: Any, batch: tuple[Any, int]) -> list[dict[str, Any]]:
        """Lightning's own `predict_step` would give `forward` the labels too."""
        if self._kind.predict_step is lightning_base(self._kind).predict_step:  # type: ignore[attr-defined, union-attr]
            outputs = model(batch[0][0] if isinstance(batch[0], list) else batch[0])
        else:
            outputs = self._call(model, "predict_step", batch)[0]
        if isinstance(outputs, tuple):
            outputs = {f"output_{place}": own for place, own in enumerate(outputs)}
        if not isinstance(outputs, Mapping):
            return self._predictions(torch.as_tensor(outputs))
        main = "prediction" if "prediction" in outputs else next(iter(outputs))
        others = {name: own for name, own in outputs.items() if name != main}
        return [
            row | {name: own[place] for name, own in others.items()}
            for place, row in enumerate(self._predictions(torch.as_tensor(outputs[main])))
        ]

    def _predictions(self, outputs: Tensor) -> list[dict[str, Any]]:
        classes = self.info.get("classes", [])
        if outputs.is_floating_point() and outputs.shape[1:] == (len(classes),) != (1,):
            is_softmax = (outputs >= 0).all() and (outputs.sum(1) - 1).abs().max() < 1e-2
            return predicted_classes(outputs.log() if is_softmax else outputs, classes)
        rows = outputs.tolist()
        if all(type(row) is int and 0 <= row < len(classes) for row in rows):
            rows = [classes[row] for row in rows]
        return [{"prediction": row} for row in rows]
