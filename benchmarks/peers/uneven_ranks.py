"""An MLP with `Steps` or with DDP: uneven_ranks.py DEVICE steps|ddp ROWS PASSES SLOWNESS.

Each rank has PASSES micro-batches of ROWS rows a step, if all get equally many. The last rank
sleeps beside each pass, so that it takes SLOWNESS times as long.
"""

import os
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

from everyrank import Steps

_UNTIMED_STEPS, _TIMED_ROWS = 4, 16_000


def main(device: str, way: str, rows: int, passes: int, slowness: int) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layers = (
        nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)) for _ in range(6)
    )
    model, in_a_step = nn.Sequential(*layers).to(device), rows * passes * ranks
    optimizer, data = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(in_a_step, 512)
    count = _UNTIMED_STEPS + min(40, _TIMED_ROWS // in_a_step)
    if way == "steps":
        sizes = {"global_batch": in_a_step, "micro_batch": rows, "steps": count}
        steps = Steps(model, torch.cat([data] * (count + 1)), **sizes)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        steps = [data.split(rows)[rank::ranks]] * count

    pause = 0.0
    for number, step in enumerate(steps):
        if number == _UNTIMED_STEPS:
            started = time.perf_counter()
        for index, batch in enumerate(step):
            time.sleep(pause)
            began, batch = time.perf_counter(), batch.to(device)
            with model.no_sync() if way == "ddp" and index < passes - 1 else nullcontext():
                (loss := (model(batch) - batch).square().sum() / in_a_step).backward()
            # A step's last pass includes the exchange, so its first one sets the pause.
            if index == 0 and rank == ranks - 1 and slowness > 1:
                loss.item()  # Waits for a GPU.
                pause = (time.perf_counter() - began) * (slowness - 1)
        optimizer.step()
        optimizer.zero_grad()
        next(model.parameters()).sum().item()
        ended = time.perf_counter()
    if rank == 0:
        print((count - _UNTIMED_STEPS) * in_a_step / (ended - started))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
