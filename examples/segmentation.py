"""Your own Dataset and task: segmentation from image and mask pairs, with no distributed code.

Draw some pairs: python examples/segmentation.py data/pairs
Train on them:   make STUDY=config/own_data.yaml
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

from everyrank import Loss, Task


class Pairs(Dataset):
    def __init__(self, source: Path, side: int = 32) -> None:
        self.images = sorted((source / "images").glob("*.png"))
        self.masks, self.size = source / "masks", (side, side)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict:
        path = self.images[index]
        image = Image.open(path).convert("RGB").resize(self.size)
        mask = Image.open(self.masks / path.name).resize(self.size, Image.Resampling.NEAREST)
        return {"image": image, "mask": np.asarray(mask) > 0}


class Segment(Task):
    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 1))

    def _logits(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return model(batch["image"].permute(0, 3, 1, 2) / 255 - 0.5)[:, 0]

    def _loss_of(self, logits: Tensor, masks: Tensor) -> Loss:
        """The mean over each image's pixels, summed over the images of the batch."""
        losses = functional.binary_cross_entropy_with_logits(
            logits, masks.float(), reduction="none"
        )
        found = logits > 0
        iou = (found & masks).sum((1, 2)) / (found | masks).sum((1, 2)).clamp(min=1)
        return Loss(losses.mean((1, 2)).sum(), {"iou": iou.sum()})

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Loss:
        return self._loss_of(self._logits(model, batch), batch["mask"])

    def evaluate(self, model: nn.Module, batch: dict[str, Tensor]) -> dict:
        """The confusion matrix of all pixels is summed over the batches of all ranks."""
        logits, masks = self._logits(model, batch), batch["mask"]
        loss, cells = self._loss_of(logits, masks), 2 * masks.flatten() + (logits > 0).flatten()
        confusion = torch.bincount(cells, minlength=4).view(2, 2)
        return {"loss": loss.total, **loss.metrics, "confusion": confusion}

    def summarise(self, results: dict) -> dict:
        confusion = results["confusion"].double()
        unions = confusion.sum(0) + confusion.sum(1) - confusion.diag()
        mean_iou = (confusion.diag() / unions).nanmean()  # Without a class that never occurs.
        return results | {"mean_iou": mean_iou, "confusion": results["confusion"].tolist()}


def draw_pairs(folder: Path, count: int = 100) -> None:
    random = np.random.RandomState(0)
    for number in range(count):
        mask, (x, y) = Image.new("L", (48, 48)), random.randint(0, 24, 2).tolist()
        ImageDraw.Draw(mask).ellipse((x, y, x + 24, y + 24), fill=255)
        pixels = random.randint(0, 128, (48, 48, 3)) + np.asarray(mask)[..., None] // 2
        for name, image in (
            ("images", Image.fromarray(pixels.astype(np.uint8))),
            ("masks", mask),
        ):
            (folder / name).mkdir(parents=True, exist_ok=True)
            image.save(folder / name / f"{number}.png")


if __name__ == "__main__":
    draw_pairs(Path(sys.argv[1]))
