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
    guesses = logits.float().argmax(1, keepdim=True)
    chances = logits.double().softmax(1).gather(1, guesses)
    return [
        {"prediction": classes[guess], "probability": chance}
        for guess, chance in zip(guesses[:, 0].tolist(), chances[:, 0].tolist(), strict=True)
    ]
