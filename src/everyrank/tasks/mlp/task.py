"""The batches, loss and evaluation of `mlp`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everyrank.data.shards.encoding import features_of
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Loss
from everyrank.tasks.classifying import predicted_classes, refuse_wrong_labels
from everyrank.tasks.mlp.model import Regressor, TwoLayers
from everyrank.tasks.predictions import Predictions
from everyrank.tasks.specialized import FineTuningTask
from everyrank.utils.errors import StudyError

_ROUNDING = 1e-12


class MlpTask(FineTuningTask):
    buffers_from_data = ("mean", "std", "label_mean", "label_std")
    buffers_of_labels = ("label_mean", "label_std")

    @property
    def _is_regression(self) -> bool:
        return "classes" not in self.info

    def review_data(self, splits: dict[str, ShardDataset]) -> None:
        refuse_wrong_labels(splits["train"])

    def build_model(self) -> nn.Module:
        wanted, info, columns = self.settings.model, self.info, len(self.info["columns"])
        if self._is_regression:
            target, fitting = "a number to predict", [1]
        else:
            classes = len(info["classes"])
            target, fitting = f"{classes} classes", [1, 2] if classes <= 2 else [classes]
        if wanted.inputs not in (None, columns) or wanted.outputs not in (None, *fitting):
            raise StudyError(
                f"the table has {columns} feature columns and {target}. Set model.inputs "
                f"to {columns} and model.outputs to {fitting[0]}, or leave both out"
            )
        dtype = torch.float64 if "float64_columns" in info else torch.float32
        mean, std = torch.tensor(info["mean"], dtype=dtype), torch.tensor(info["std"], dtype=dtype)
        if self._is_regression:
            scale = (info["label_mean"], info["label_std"])
            return Regressor(mean, std, wanted.hidden, wanted.activation, *scale)
        outputs = wanted.outputs or fitting[0]
        return TwoLayers(mean, std, wanted.hidden, outputs, wanted.activation)

    def class_layer(self, model: nn.Module) -> str:
        return "narrow"

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        outputs = model(features_of(batch))
        if self._is_regression:
            return [{"prediction": value} for value in outputs.tolist()]
        if outputs.shape[1] == 1:  # It is the second class's logit, beside 0 for the first.
            outputs = functional.pad(outputs, (1, 0))
        return predicted_classes(outputs[:, : len(self.info["classes"])], self.info["classes"])

    def _standardised(self, labels: Tensor) -> Tensor:
        return (labels - self.info["label_mean"]) / self.info["label_std"]

    def _loss_of(self, outputs: Tensor, labels: Tensor) -> Loss:
        if self._is_regression:
            # Standardised, so that one learning rate suits prices and probabilities alike.
            return Loss(((outputs - labels) / self.info["label_std"]).square().sum().float())
        logits = outputs.float()
        if logits.shape[1] == 1:
            predicted = logits[:, 0] > 0
            total = functional.binary_cross_entropy_with_logits(
                logits[:, 0], labels.float(), reduction="sum"
            )
        else:
            predicted = logits.argmax(1)
            total = functional.cross_entropy(logits, labels, reduction="sum")
        return Loss(total, {"accuracy": (predicted == labels).sum()})

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        return self._loss_of(model(features_of(batch)), batch["label"])

    def evaluate(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        outputs, labels = model(features_of(batch)), batch["label"]
        if type(self).loss is MlpTask.loss:
            loss = self._loss_of(outputs, labels)
            results = {"loss": loss.total, **loss.metrics}
        else:  # A subclass is scored by its own loss.
            results = super().evaluate(model, batch)
        if not self._is_regression:
            return results | {"predictions": Predictions(labels, logits=outputs)}
        standardised = self._standardised(labels)
        results |= {"label": standardised.sum(), "label_squared": standardised.square().sum()}
        return results | {"predictions": Predictions(labels, values=outputs)}

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        if self._is_regression:
            mean, mean_square = results.pop("label"), results.pop("label_squared")
            results["rmse"] = math.sqrt(results["loss"]) * self.info["label_std"]
            # R² is undefined if all held-out labels are the same.
            if (variance := mean_square - mean**2) > _ROUNDING * mean_square:
                results["r2"] = 1 - results["loss"] / variance
        return results

    def tensor_parallel_plan(self) -> dict[str, Any]:
        from everyrank.tasks.mlp.plan import plan  # Late: importing DTensor takes a second.

        return plan()
