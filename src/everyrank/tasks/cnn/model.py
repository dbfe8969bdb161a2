"""The networks of `cnn`: a small one of our own, or one of torchvision's."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from everyrank.utils.errors import StudyError, describe, suggest

_POOLED_SIDE = 4


@lru_cache
def _averaging_matrix(size: int, side: int, device: torch.device) -> Tensor:
    matrix = torch.zeros(side, size)
    for cell in range(side):
        start, stop = cell * size // side, math.ceil((cell + 1) * size / side)
        matrix[cell, start:stop] = 1 / (stop - start)
    return matrix.to(device)


def adaptive_average_pool(images: Tensor, side: int) -> Tensor:
    """`nn.AdaptiveAvgPool2d` as matrix products; torch's has no deterministic CUDA backward."""
    count, channels, height, width = images.shape
    pixels = images.permute(0, 2, 3, 1)
    rows = _averaging_matrix(height, side, images.device) @ pixels.reshape(count, height, -1)
    cells = _averaging_matrix(width, side, images.device) @ rows.view(-1, width, channels)
    return cells.view(count, side, side, channels).permute(0, 3, 1, 2)


class AveragePool(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side

    def forward(self, images: Tensor) -> Tensor:
        return adaptive_average_pool(images, self._side)


class Normalise(nn.Module):
    """Turns uint8 images, channels last, into standardised floats. The statistics are saved too."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: list[float], std: list[float], channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))
        self._channels = channels

    def forward(self, images: Tensor) -> Tensor:
        scaled = (images / 255 - self.mean) / self.std
        return scaled.expand(-1, -1, -1, self._channels).permute(0, 3, 1, 2)


class Resize(nn.Module):
    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size

    def forward(self, images: Tensor) -> Tensor:
        shrinks = self._size[0] < images.shape[2]
        return nn.functional.interpolate(images, self._size, mode="bilinear", antialias=shrinks)


class Dropout(nn.Dropout):
    """Draws uniform numbers, which on a CPU takes a third of the time of torch's Bernoulli draw."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        kept = torch.rand(values.shape, device=values.device).ge_(self.p)
        return values * kept.div_(1 - self.p).to(values.dtype)


class SmallCnn(nn.Module):
    def __init__(self, channels: int, classes: int, dropout: tuple[float, float]) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, pooled: bool) -> list[nn.Module]:
            # Pooling before ReLU is the same function, on a quarter of the values.
            pool = [nn.MaxPool2d(2)] if pooled else []
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            if inputs == 1:  # Nothing moves, but DDP warns unless the strides are the gradient's.
                convolution.weight.data = convolution.weight.to(memory_format=torch.channels_last)
            return [convolution, nn.BatchNorm2d(outputs), *pool, nn.ReLU()]

        self.features = nn.Sequential(
            *block(channels, 16, True), *block(16, 32, True), *block(32, 64, False)
        )
        self.classifier = nn.Sequential(
            Dropout(dropout[0]),
            nn.Linear(64 * _POOLED_SIDE**2, 128),
            nn.ReLU(),
            Dropout(dropout[1]),
            nn.Linear(128, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        pooled = adaptive_average_pool(self.features(images), _POOLED_SIDE)
        return self.classifier(pooled.flatten(1))


def head_of(network: nn.Module) -> str:
    """Return the name of the layer that scores the classes. SqueezeNet's is a convolution."""
    return [n for n, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]


def torchvision_classifier(name: str, classes: int, height: int, width: int) -> nn.Module:
    from torchvision import models

    known = models.list_models(module=models)
    if name not in known:
        raise StudyError(f"model.architecture: torchvision has no '{name}'; {suggest(name, known)}")
    single_output = {"aux_logits": False, "init_weights": True}
    options = single_output if name in ("googlenet", "inception_v3") else {}
    model = models.get_model(name, weights=None, num_classes=classes, **options)
    # VGG and AlexNet pool to a grid. The others pool to one cell, which torch does as a mean.
    side = int(np.max(getattr(getattr(model, "avgpool", None), "output_size", 1)))
    if side > 1:
        model.avgpool = AveragePool(side)
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, height, width))
    except (AssertionError, RuntimeError) as error:
        raise StudyError(
            f"model.architecture: {name} cannot take images of {height} x {width} "
            f"({describe(error)}). Choose another, or add  resize: 224  to model."
        ) from error
    return model.train()
