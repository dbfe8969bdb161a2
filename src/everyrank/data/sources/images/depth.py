"""Images of more than 8 bits, or of signed or floating-point values, and how they are scaled."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from everyrank.data.shards.limits import Limits
from everyrank.data.sources.pillow import File, open_image

_BITS_PER_SAMPLE, _SAMPLE_FORMAT = 258, 339
_UNSIGNED, _SIGNED = 1, 2
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}
_FEWEST_LEVELS = 4
_ROWS_AT_ONCE = 256


class Range(NamedTuple):
    low: float
    high: float
    of_integers: bool


SIXTEEN_BITS = Range(0, 65535, True)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _has_deep_colour(image: Any) -> bool:
    modes = [_raw_mode(tile) for tile in image.tile]
    is_deep = all(
        mode[:-4] in ("RGB", "RGBA", "RGBX") and mode[-4:] in _OTHER_BYTE for mode in modes
    )
    return bool(modes) and is_deep


def _has_deep_grey(image: Any) -> bool:
    """Whether it is 16-bit grey with alpha, which Pillow cuts to 8 bits too."""
    return [_raw_mode(tile) for tile in image.tile] == ["LA;16B"]


def _tag(image: Image.Image, number: int, default: int) -> int:
    return getattr(image, "tag_v2", {}).get(number, (default,))[0]


def is_deep(image: Image.Image) -> bool:
    """Ask before the image is loaded."""
    signed_bytes = image.mode == "L" and _tag(image, _SAMPLE_FORMAT, _UNSIGNED) == _SIGNED
    return image.mode[0] in "IF" or signed_bytes or _has_deep_colour(image) or _has_deep_grey(image)


def _upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _low_bytes(file: File, limits: Limits) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    image: Any
    with open_image(file, limits) as image:
        for place, tile in enumerate(image.tile):
            mode = _raw_mode(tile)[:-4] + _OTHER_BYTE[_raw_mode(tile)[-4:]]
            args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            image.tile[place] = tile._replace(args=args)
        return _upright(image)


def read(file: File, limits: Limits) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values as the file holds them, and the 8-bit alpha channel if there is one."""
    image: Any
    with open_image(file, limits) as image:
        if _has_deep_grey(image):  # Its four bytes come through unchanged as four channels.
            image.tile = [image.tile[0]._replace(args="RGBA")]
            parts = _upright(image)
            return parts[..., 0].astype(np.uint16) << 8 | parts[..., 1], parts[..., 2]
        in_colour, signed = _has_deep_colour(image), _tag(image, _SAMPLE_FORMAT, _UNSIGNED)
        is_uint32 = _tag(image, _BITS_PER_SAMPLE, 0) == 32 and signed == _UNSIGNED
        values, mode = _upright(image), image.mode
    if in_colour:
        colour = values[..., :3].astype(np.uint16) << 8 | _low_bytes(file, limits)[..., :3]
        return colour, values[..., 3] if mode == "RGBA" else None
    if mode == "L":
        return values.view(np.int8), None
    return values.view(np.uint32) if is_uint32 else values, None


def range_of(values: np.ndarray) -> Range:
    return Range(values.min().item(), values.max().item(), values.dtype.kind != "f")


def common_range(ranges: list[Range], wanted: tuple[float, float] | None) -> Range:
    of_integers = all(found.of_integers for found in ranges)
    if wanted:
        return Range(*wanted, of_integers and all(float(end).is_integer() for end in wanted))
    low, high = min(found.low for found in ranges), max(found.high for found in ranges)
    # Images that use most of 16 bits keep their high byte, as every viewer shows them.
    if of_integers and 0 <= low <= high < 2**16 and (high - low >= 2**15 or high == low):
        return SIXTEEN_BITS
    return Range(low, high, of_integers)


def count_flattened(ranges: Iterable[Range], common: Range) -> int:
    """Count the images that vary, but by too little of the common range to show it."""
    step = (common.high - common.low) / 256
    return sum(0 < found.high - found.low < _FEWEST_LEVELS * step for found in ranges)


def to_bytes(values: np.ndarray, scale: Range) -> np.ndarray:
    """Cut the range into 256 equal parts."""
    # Integers stand for intervals, so 0 to 255 is 256 wide and stays as it is.
    counts_ends = scale.of_integers and scale.high - scale.low >= 255
    width = (scale.high - scale.low + counts_ends) or 1
    scaled = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        levels = (values[rows].astype(np.float64) - scale.low) * 256 / width
        scaled[rows] = levels.clip(0, 255)
    return scaled
