"""One script, with `Steps` or with DDP: own_loop.py SHARDS DEVICE steps|ddp, under torchrun."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from cnn_recipe import GLOBAL_BATCH, FashionMnist, textbook_cnn
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from everyrank import Steps

IMAGES = 100 * GLOBAL_BATCH


def main(shards: str, device: str, way: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    images, share = Subset(FashionMnist(Path(shards)), range(IMAGES)), GLOBAL_BATCH
    share //= dist.get_world_size()
    model = textbook_cnn().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    if way == "steps":
        steps = Steps(model, images, global_batch=GLOBAL_BATCH, micro_batch=share, epochs=1)
    else:
        model = nn.parallel.DistributedDataParallel(model)
        steps = ([batch] for batch in DataLoader(images, share, sampler=DistributedSampler(images)))

    def loss_of(batch: Tensor, labels: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(model(batch.to(device)), labels.to(device))
        return loss * (share / GLOBAL_BATCH) if way == "steps" else loss

    dist.barrier()
    started = time.perf_counter()
    for step in steps:
        for batch in step:
            loss = loss_of(*batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss.item()  # Waits for a GPU.
    if dist.get_rank() == 0:
        print(IMAGES / (time.perf_counter() - started))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
