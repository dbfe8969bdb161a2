"""What the built-in classifiers ask of their data, and how they word a prediction."""

from typing import Any

from torch import Tensor

from everyrank.data.shards.manifest import DATASET
from everyrank.data.shards.reader import ShardDataset
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.storage import read_record


def refuse_wrong_labels(splits: dict[str, ShardDataset]) -> None:
    record = read_record(splits["train"].folder.parent / DATASET, "dataset")
    problems, settings = record.get("label_problems"), record["settings"]
    if problems and not settings["trust_labels"]:
        raise DataError(
            f"{settings['source']}: a classifier cannot be trained on these labels:"
            f"{bullets(problems)}\nIf they are meant, add  trust_labels: true  to the dataset."
        )


def predicted_classes(logits: Tensor, classes: list[str]) -> list[dict[str, Any]]:
    columns = [f"probability_{name}" for name in classes]
    predicted, probabilities = logits.float().argmax(1), logits.double().softmax(1)
    return [
        {"prediction": classes[number], "probability": own[number]}
        | dict(zip(columns, own, strict=True))
        for number, own in zip(predicted.tolist(), probabilities.tolist(), strict=True)
    ]
