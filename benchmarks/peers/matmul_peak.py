"""The FLOP/s of large matrix products, added up over ranks that all run at once under torchrun."""

import os
import sys
import time

import torch
import torch.distributed as dist

SECONDS = 8


def main() -> None:
    device, precision = sys.argv[1:]
    dist.init_process_group("gloo")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    side = 8192 if device == "cuda" else 2048
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)

    def multiply() -> None:
        torch.mm(left, right, out=product)[0, 0].item()  # Waits for a GPU.

    multiply()
    dist.barrier()
    started, products = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        multiply()
        products += 1
    rate = torch.tensor(products * 2 * side**3 / (time.perf_counter() - started))
    dist.all_reduce(rate)
    if dist.get_rank() == 0:
        print(rate.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
