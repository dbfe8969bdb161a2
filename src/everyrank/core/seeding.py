"""Seeds the global generators from a place in the run, and makes the kernels deterministic."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.utils.deterministic

from everyrank.core.order import derive_seed


@contextmanager
def preserving_rng_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def enable_determinism(threads: int, device: torch.device) -> None:
    """The kernels of one CPU thread are deterministic as they are."""
    torch.set_num_threads(threads)
    if device.type == "cuda" or threads > 1:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"  # torch's switch does not reach it.
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        # It would fill every new tensor, at the cost of a kernel each.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def seed_everything(*parts: object) -> None:
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
