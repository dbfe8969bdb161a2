"""Your own task on text: a classifier on a pretrained encoder, with its labels from `keep`.

Write some reviews: python examples/text_classifier.py data/reviews
Train on them:      make STUDY=config/text_classifier.yaml
Label new ones:     everyrank predict results/text_classifier/runs/sentiment/default \\
                        data/reviews/unlabelled.csv --out sentiment.csv
"""

import csv
import itertools
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from everyrank import Loss, Task


class TextClassifier(Task):
    """`model` has the encoder's `name`, and the `classes` as the field `label` spells them."""

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.settings.model["name"])

    @cached_property
    def classes(self) -> list[str]:
        return [str(name) for name in self.settings.model["classes"]]

    def build_model(self) -> nn.Module:
        return AutoModelForSequenceClassification.from_pretrained(
            self.settings.model["name"], num_labels=len(self.classes), dtype=torch.float32
        )

    def _class_of(self, sample: dict) -> int:
        if (label := str(sample["label"])) not in self.classes:
            raise ValueError(f"{sample['text'][:50]!r} has the label {label}, not in model.classes")
        return self.classes.index(label)

    def make_batch(self, samples: list[dict], training: bool) -> dict[str, Any]:
        texts = [sample["text"] for sample in samples]
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        if not training and any(sample["label"] in (None, "") for sample in samples):
            return {"inputs": dict(inputs)}  # Rows to predict for.
        return {"inputs": dict(inputs), "labels": torch.tensor([*map(self._class_of, samples)])}

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        logits, labels = model(**batch["inputs"]).logits, batch["labels"]
        total = functional.cross_entropy(logits, labels, reduction="sum")
        return Loss(total, {"accuracy": (logits.argmax(dim=1) == labels).sum()})

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        best = model(**batch["inputs"]).logits.softmax(dim=1).max(dim=1)
        return [
            {"prediction": self.classes[place], "probability": probability}
            for place, probability in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]


def write_reviews(folder: Path) -> None:
    things = ("film", "meal", "hotel", "book", "concert", "service", "game", "phone")
    words = {
        "positive": ("great", "lovely", "superb", "a delight", "worth every penny"),
        "negative": ("awful", "dull", "terrible", "a mess", "a waste of money"),
    }
    labelled = [
        (sentence.format(thing, word), label)
        for label in words
        for sentence, thing, word in itertools.product(
            ("The {} was {}.", "I found the {} {}."), things, words[label]
        )
    ]
    unlabelled = [("What a wonderful evening.",), ("The worst trip of my life.",)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (
        ("labelled", [("text", "label"), *labelled]),
        ("unlabelled", [("text",), *unlabelled]),
    ):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    write_reviews(Path(sys.argv[1]))
