"""The batches, loss and evaluation of `mlp`."""

from typing import Any

from torch import nn
from torch.nn import functional

from everyrank.errors import StudyError
from everyrank.tasks.base import Loss, Task
from everyrank.tasks.mlp.model import TwoLayers


class MlpTask(Task):
    def build_model(self) -> nn.Module:
        wanted, columns = self.settings.model, len(self.info["columns"])
        classes = len(self.info["classes"])
        fitting = (1, 2) if classes <= 2 else (classes,)
        if wanted.inputs not in (None, columns) or wanted.outputs not in (None, *fitting):
            raise StudyError(
                f"the table has {columns} feature columns and {classes} classes. Set model.inputs "
                f"to {columns} and model.outputs to {fitting[0]}, or leave both out"
            )
        outputs = wanted.outputs or fitting[0]
        return TwoLayers(
            self.info["mean"], self.info["std"], wanted.hidden, outputs, wanted.activation
        )

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        logits, labels = model(batch["features"]).float(), batch["label"]
        if logits.shape[1] == 1:
            guesses = logits[:, 0] > 0
            total = functional.binary_cross_entropy_with_logits(
                logits[:, 0], labels.float(), reduction="sum"
            )
        else:
            guesses = logits.argmax(1)
            total = functional.cross_entropy(logits, labels, reduction="sum")
        return Loss(total, {"accuracy": (guesses == labels).sum()})

    def tensor_parallel_plan(self) -> dict[str, Any]:
        from everyrank.tasks.mlp.plan import plan  # Late: importing DTensor takes a second.

        return plan()
