"""A Dataset and LightningModules in the style of Lightning's own examples."""

import lightning
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torchmetrics import Accuracy, F1Score


class Points(torch.utils.data.Dataset):
    def __init__(self, source, as_dict=False):
        self.points = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
        self.as_dict = as_dict

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point, label = self.points[index], int(self.points[index, :3].argmax())
        return {"x": point, "y": label} if self.as_dict else (point, label)


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.05, schedule="one_cycle"):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        self.accuracy = Accuracy("multiclass", num_classes=3)
        self.f1 = F1Score("multiclass", num_classes=3, average="macro")

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = functional.cross_entropy(self(x), y) * (1 + self.global_step / 10)
        self.log("train_acc", self.accuracy(self(x), y), prog_bar=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", functional.cross_entropy(self(x), y), sync_dist=True)

    def test_step(self, batch, batch_idx):
        x, y = batch
        self.f1.update(self(x), y)
        self.log_dict({"test_f1": self.f1, "test_acc": (self(x).argmax(1) == y).float().mean()})

    def configure_optimizers(self):
        optimizer, name = (
            torch.optim.Adam(self.parameters(), self.hparams.lr),
            self.hparams.schedule,
        )
        if name == "epochs":
            return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.5)]
        if name == "plateau":
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}
        steps = self.trainer.estimated_stepping_batches
        scheduler = lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class AutoEncoder(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = nn.Linear(6, 2), nn.Linear(2, 6)

    def training_step(self, batch):
        loss = functional.mse_loss(self.decoder(self.encoder(batch["x"])), batch["x"])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.decoder.parameters(), lr=0.1, momentum=0.9)


class ReturnsItsAccuracy(Classifier):
    def validation_step(self, batch, batch_idx):
        accuracy = (self(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log("val_acc", accuracy)
        return accuracy

    def test_step(self, batch, batch_idx):
        self.log("test_epoch", float(self.current_epoch))


class LogsNothing(Classifier):
    def validation_step(self, batch, batch_idx):
        return torch.tensor(-1.0)

    def predict_step(self, batch, batch_idx):
        return {"logits": batch, "twice": 2 * batch}


class WithHooks(Classifier):
    def on_train_epoch_end(self):
        self.accuracy.reset()

    def train_dataloader(self):
        return []


class ByHand(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class TwoOptimizers(Classifier):
    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters()) for layer in self.layers[::2]]


class LogsTheLargest(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("largest", batch[0].max(), reduce_fx="max")


class AsksTheTrainer(Classifier):
    def training_step(self, batch, batch_idx):
        return self.trainer.datamodule.loss(batch)
