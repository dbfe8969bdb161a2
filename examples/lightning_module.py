"""An ordinary LightningModule, which is a task as it stands.

datasets:
  digits: {kind: images, source: mnist-5k}
experiments:
  net: {task: "examples/lightning_module.py:Net", dataset: digits, model: {width: 64}}
"""

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Accuracy


class Net(lightning.LightningModule):
    def __init__(self, width: int = 64, lr: float = 1e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.flatten(1))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return functional.cross_entropy(self(images), labels)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.accuracy(logits := self(images), labels)
        self.log_dict(
            {"val_loss": functional.cross_entropy(logits, labels), "val_acc": self.accuracy}
        )

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }
