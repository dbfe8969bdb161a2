"""What classifiers ask of their data, and how the built-in ones word a prediction."""

import ast
from typing import Any

from torch import Tensor

from everyrank.data.shards.manifest import DATASET
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.import_graph import modules_behind
from everyrank.utils.storage import read_record
from everyrank.utils.user_code import is_user_code, parse


def reads_classes(settings: Experiment) -> bool:
    """Whether a task's code names the field `label` or the `classes`, as a classifier has to."""
    if not is_user_code(settings.task):
        return False  # `cnn` and `mlp` check for themselves, and so for their subclasses.
    modules = (module for module in modules_behind(settings.code()) if module.is_user_code)
    nodes = (node for module in modules for node in ast.walk(parse(module.path)))
    return any(isinstance(n, ast.Constant) and n.value in ("label", "classes") for n in nodes)


def refuse_wrong_labels(train: ShardDataset) -> None:
    record = read_record(train.folder.parent / DATASET, "dataset")
    problems, settings = record.get("label_problems"), record["settings"]
    if problems and not (settings["trust_labels"] or "unfit_labels" in settings.get("allow", ())):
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
