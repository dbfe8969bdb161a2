"""Has torch compute the same bits each time."""

import os

import torch
import torch.utils.deterministic


def repeat_bits(threads: int, device: torch.device) -> None:
    """The kernels of one CPU thread are deterministic as they are."""
    torch.set_num_threads(threads)
    if device.type == "cuda" or threads > 1:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"  # torch's switch does not reach it.
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        # It would fill every new tensor, at the cost of a kernel each.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
