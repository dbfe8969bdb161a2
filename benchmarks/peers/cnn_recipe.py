"""The CNN as tutorials write it. Start it with torchrun; it prints images per second."""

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
from torchvision import transforms

from everyrank import ShardDataset

GLOBAL_BATCH = 256


class FashionMnist(Dataset):
    """Serves images as torchvision's class does: from one array in memory, through PIL."""

    def __init__(self, shards: Path) -> None:
        samples = list(ShardDataset(shards))
        self.images = np.stack([sample["image"][..., 0] for sample in samples])
        self.labels = np.array([sample["label"] for sample in samples])
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(0.286, 0.353)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def textbook_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(4)),
        *(nn.Flatten(), nn.Dropout(0.5), nn.Linear(1024, 128), nn.ReLU()),
        *(nn.Dropout(0.3), nn.Linear(128, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ddp", action="store_true", help="in place of an all-reduce a parameter")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.backends.cudnn.allow_tf32 = False  # The same precision as everyrank's fp32.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks, images = dist.get_world_size(), FashionMnist(arguments.shards)
    sampler = DistributedSampler(images)
    loader = DataLoader(images, GLOBAL_BATCH // ranks, sampler=sampler, num_workers=2)
    torch.manual_seed(42)
    model = textbook_cnn().to(device)
    model = nn.parallel.DistributedDataParallel(model) if arguments.ddp else model
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-4)

    dist.barrier()
    started = time.perf_counter()
    for batch, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch.to(device)), labels.to(device))
        loss.backward()
        for parameter in () if arguments.ddp else model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= ranks
        optimizer.step()
    loss.item()  # Waits for a GPU.
    if dist.get_rank() == 0:
        print(len(images) / (time.perf_counter() - started))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
