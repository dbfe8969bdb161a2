"""Finds the images in samples whose fields are not known beforehand."""

from collections.abc import Iterator

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.utils.panels import Picture

_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8
_LONGEST_RATIO = 8


def _as_image(value: object) -> np.ndarray | None:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return None
    array = value[..., None] if value.ndim == 2 else value
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNELS:
        return None
    short, long = sorted(array.shape[:2])
    if short < _SMALLEST_SIDE or long > _LONGEST_RATIO * short:
        return None
    if array.dtype == np.uint8 and array.shape[2] > 1:
        return array
    # Stretched, since a mask of zeros and ones would look black.
    levels = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    return (255 * (levels - levels.min()) / (np.ptp(levels) or 1)).astype(np.uint8)


def images_in(samples: list[Sample]) -> Iterator[Picture]:
    for sample in samples:
        for field, value in sample.items():
            if (picture := _as_image(value)) is not None:
                yield Picture(picture, field)
