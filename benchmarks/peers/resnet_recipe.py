"""ResNet-18 with torchvision's transforms, a DataLoader and DDP. Start it with torchrun."""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import models
from torchvision.transforms import v2

from everyrank import ShardDataset


class Augmented(Dataset):
    """Serves images as torchvision's classes do: from one array in memory, through PIL."""

    def __init__(self, shards: Path, count: int) -> None:
        split = ShardDataset(shards)
        samples = [split[position] for position in range(min(count, len(split)))]
        self.images = np.stack([sample["image"][..., 0] for sample in samples])
        self.labels = [sample["label"] for sample in samples]
        side = self.images.shape[1]
        self.transform = v2.Compose(
            [
                v2.RandomCrop(side, padding=side // 8),
                v2.RandomHorizontalFlip(),
                v2.RGB(),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.286] * 3, [0.353] * 3),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path)
    parser.add_argument("images", type=int)
    parser.add_argument("global_batch", type=int)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.backends.cudnn.allow_tf32 = False  # The same precision as everyrank's fp32.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    images = Augmented(arguments.shards, arguments.images)
    batch_size = arguments.global_batch // dist.get_world_size()
    loader = DataLoader(images, batch_size, sampler=DistributedSampler(images), num_workers=2)
    torch.manual_seed(42)
    model = nn.parallel.DistributedDataParallel(models.resnet18(num_classes=10).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-4)

    dist.barrier()
    started = time.perf_counter()
    for batch, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
    loss.item()  # Waits for a GPU.
    if dist.get_rank() == 0:
        print(len(images) / (time.perf_counter() - started))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
