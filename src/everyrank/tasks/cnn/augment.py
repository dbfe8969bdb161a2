"""Random changes to training images. They draw from torch's generator, which the loop seeds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from everyrank.utils.errors import StudyError, describe, suggest

Change = Callable[[Tensor], Tensor]
"""Of a batch of uint8 images, channels first."""


def _crop(images: Tensor) -> Tensor:
    """`RandomCrop` after padding by an eighth, with one padding and one draw for the batch."""
    height, width = images.shape[2:]
    down, across = max(1, height // 8), max(1, width // 8)
    padded = functional.pad(images, [across, down])
    tops, lefts = (torch.randint(2 * most + 1, (len(images),)).tolist() for most in (down, across))
    windows = zip(padded, tops, lefts, strict=True)
    return torch.stack(
        [one[:, top : top + height, left : left + width] for one, top, left in windows]
    )


def _to_half(flip: Change) -> Change:
    def change(images: Tensor) -> Tensor:
        chosen = torch.rand(len(images), 1, 1, 1) < 0.5
        return torch.where(chosen, flip(images), images)

    return change


def _to_each(transform: Change) -> Change:
    """Given a whole batch, torchvision would draw once, and treat all its images alike."""
    return lambda images: torch.stack([transform(image) for image in images])


def _named(name: str, size: tuple[int, int]) -> Change:
    smooth = v2.InterpolationMode.BILINEAR
    return {
        "crop": _crop,
        "flip": _to_half(functional.horizontal_flip),
        "vertical_flip": _to_half(functional.vertical_flip),
        "resized_crop": _to_each(v2.RandomResizedCrop(size, scale=(0.35, 1))),
        "rotate": _to_each(v2.RandomRotation(15, smooth)),
        "color_jitter": _to_each(v2.ColorJitter(0.4, 0.4, 0.4)),
        "erase": _to_each(v2.RandomErasing(0.25)),
        "rand_augment": _to_each(v2.RandAugment(interpolation=smooth)),
        "trivial_augment": _to_each(v2.TrivialAugmentWide(interpolation=smooth)),
    }[name]


def _from_torchvision(name: str, options: dict[str, Any]) -> Change:
    known = {
        key: kind
        for key, kind in vars(v2).items()
        if isinstance(kind, type) and issubclass(kind, v2.Transform)
    }
    if name not in known:
        raise StudyError(f"model.augment: torchvision has no '{name}'; {suggest(name, known)}")
    return _to_each(known[name](**options))


class Augmentation:
    def __init__(self, wanted: tuple[str | dict[str, Any], ...], shape: list[int]) -> None:
        height, width, channels = shape
        trial = torch.zeros(2, channels, height, width, dtype=torch.uint8)
        self._changes: list[Change] = []
        for entry in wanted:
            try:
                # This may happen after a batch's seeding, and must not move its draws.
                with torch.random.fork_rng(devices=[]):
                    if isinstance(entry, str):
                        change = _named(entry, (height, width))
                    else:
                        change = _from_torchvision(*next(iter(entry.items())))
                    changed = change(trial)
            except (TypeError, ValueError, RuntimeError) as error:
                raise StudyError(
                    f"model.augment: {entry} cannot be applied to images of {height} x {width} x "
                    f"{channels} ({describe(error)}). Correct its arguments, or remove it."
                ) from error
            if (changed.shape, changed.dtype) != (trial.shape, trial.dtype):
                raise StudyError(
                    f"model.augment: {entry} changes the images' shape or type, and held-out "
                    f"images would keep theirs. Make it give {height} x {width} x {channels} bytes."
                )
            self._changes.append(change)

    def __call__(self, images: Tensor) -> Tensor:
        """Take and return a batch with its channels last."""
        images = images.permute(0, 3, 1, 2)
        for change in self._changes:
            images = change(images)
        return images.permute(0, 2, 3, 1).contiguous()
