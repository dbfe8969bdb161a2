"""The batches, loss and evaluation of `cnn`."""

from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from everyrank.data.shards.codec import KEY, Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Loss
from everyrank.tasks.classifying import predicted_classes, refuse_wrong_labels
from everyrank.tasks.cnn.model import Normalise, Resize, SmallCnn, head_of, torchvision_classifier
from everyrank.tasks.cnn.pretrained import load_pretrained
from everyrank.tasks.cnn.settings import CnnModel
from everyrank.tasks.predictions import Predictions
from everyrank.tasks.specialized import FineTuningTask
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.findings.training import ADVICE

_MISTAKES_KEPT = 12
_MOST_CLASSES_IN_MATRIX = 100


def _refuse_other_images(shape: list[int], _: nn.Module, given: tuple[Tensor]) -> None:
    (images,) = given
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[-1] != shape[-1]:
        raise DataError(
            f"this model normalises its images itself. Give it uint8 of shape [batch, "
            f"{str(shape)[1:]}, not {images.dtype} of shape {list(images.shape)}."
        )


class CnnTask(FineTuningTask):
    buffers_from_data = ("normalise.mean", "normalise.std")

    def review_data(self, splits: dict[str, ShardDataset]) -> None:
        refuse_wrong_labels(splits["train"])
        wanted = self.settings.model
        if wanted.architecture and wanted.dropout != CnnModel().dropout:
            ADVICE.report(f"model.dropout has no effect on {wanted.architecture}. Remove it.")

    def build_model(self) -> nn.Module:
        wanted, classes = self.settings.model, len(self.info["classes"])
        height, width, channels = self.info["shape"]
        if wanted.resize:
            scale = wanted.resize / min(height, width)
            height, width = round(height * scale), round(width * scale)
        if min(height, width) < 4:
            raise StudyError(f"cnn needs images of 4 x 4 or more; these are {height} x {width}")
        if wanted.architecture:
            channels = 3
            network = torchvision_classifier(wanted.architecture, classes, height, width)
        else:
            network = SmallCnn(channels, classes, wanted.dropout)
        mean, std = self.info["mean"], self.info["std"]
        if wanted.pretrained and self.is_restoring:
            mean, std = [0.0] * 3, [1.0] * 3  # The run's file has them, so nothing is fetched.
        elif wanted.pretrained:
            mean, std = load_pretrained(network, wanted, self.revisions)
        normalise = Normalise(list(wanted.mean or mean), list(wanted.std or std), channels)
        if self.is_restoring:
            normalise.register_forward_pre_hook(partial(_refuse_other_images, self.info["shape"]))
        resize = {"resize": Resize((height, width))} if wanted.resize else {}
        return nn.Sequential(OrderedDict(normalise=normalise, **resize, network=network))

    def class_layer(self, model: nn.Module) -> str:
        return head_of(model)

    @cached_property
    def _augment(self) -> Callable[[Tensor], Tensor]:
        from everyrank.tasks.cnn.augment import Augmentation  # Late: torchvision takes seconds.

        return Augmentation(self.settings.model.augment, self.info["shape"])

    def make_batch(self, samples: list[Sample], training: bool) -> dict[str, Any]:
        batch = super().make_batch(samples, training)
        if training and self.settings.model.augment:
            batch["image"] = self._augment(batch["image"])
        return batch

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        return predicted_classes(model(batch["image"]), self.info["classes"])

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        logits = model(batch["image"]).float()
        total = functional.cross_entropy(logits, batch["label"], reduction="sum")
        return Loss(total, {"accuracy": (logits.argmax(1) == batch["label"]).sum()})

    def evaluate(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        logits, labels = model(batch["image"]).float(), batch["label"]
        losses, guesses = (
            functional.cross_entropy(logits, labels, reduction="none"),
            logits.argmax(1),
        )
        columns = (losses.tolist(), batch[KEY], labels.tolist(), guesses.tolist())
        return {
            "loss": losses.sum(),
            "accuracy": (guesses == labels).sum(),
            "guesses": list(zip(*columns, strict=True)),
            "predictions": Predictions(labels, logits=logits),
        }

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        guesses, classes = results.pop("guesses"), len(self.info["classes"])
        wrong = sorted((guess for guess in guesses if guess[2] != guess[3]), reverse=True)
        results["mistakes"] = [
            {"key": int(key), "label": label, "guess": guess}
            for _, key, label, guess in wrong[:_MISTAKES_KEPT]
        ]
        if classes <= _MOST_CLASSES_IN_MATRIX:
            cells = [label * classes + guess for _, _, label, guess in guesses]
            matrix = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
            results["confusion"] = matrix.tolist()
        return results
