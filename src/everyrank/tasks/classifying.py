"""What the built-in classifiers ask of their data."""

from everyrank.errors import DataError, bullets
from everyrank.shards.manifest import DATASET
from everyrank.shards.reader import ShardDataset
from everyrank.storage import read_record


def refuse_wrong_labels(splits: dict[str, ShardDataset]) -> None:
    record = read_record(splits["train"].folder.parent / DATASET, "dataset")
    problems, settings = record.get("label_problems"), record["settings"]
    if problems and not settings["trust_labels"]:
        raise DataError(
            f"{settings['source']}: a classifier cannot be trained on these labels:"
            f"{bullets(problems)}\nIf they are meant, add  trust_labels: true  to the dataset."
        )
