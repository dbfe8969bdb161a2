"""Adding one micro-batch's gradient to a step's sum, on one thread."""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from everyrank.core import GradientSum
from suites import Race, Rival

# The weights of the medium piano model's layers.
_SHAPES = [(512,)] * 16 + [(512, 512)] * 32 + [(2048, 512)] * 24
_PASSES = 10


def races(folder: Path, options: Namespace) -> list[Race]:
    torch.set_num_threads(1)
    gradients = [torch.randn(shape, device=options.device) / 100 for shape in _SHAPES]
    weights = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    total, floats = GradientSum(weights, None, 1000), list(map(torch.zeros_like, gradients))
    total.tiny, total.defer_overflow_check = False, options.device == "cuda"

    def as_integers(compiled: bool = False) -> None:
        total.compiled = compiled
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        total.collect()

    def rate(add: Callable[[], object]) -> float:
        add()
        floats[0][0].item()  # Waits for a GPU.
        started = time.perf_counter()
        for _ in range(_PASSES):
            add()
        floats[0][0].item()
        millions = _PASSES * sum(gradient.numel() for gradient in gradients) / 1e6
        return millions / (time.perf_counter() - started)

    rival = Rival("adding floats", lambda: rate(lambda: torch._foreach_add_(floats, gradients)))
    unit, compiled = "million entries/s", partial(as_integers, compiled=True)
    return [
        Race("Adding a gradient", unit, partial(rate, as_integers), [rival]),
        Race("Adding a gradient in one compiled kernel", unit, partial(rate, compiled), [rival]),
    ]
