"""Opens images with Pillow, within the dataset's limits and without running other programs."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

from everyrank.data.shards.limits import Limits
from everyrank.utils.errors import BadFile

File = Path | IO[bytes] | bytes
# EPS is handed to Ghostscript, and IPTC may hold EPS. Of the others Pillow reads only the header.
_NOT_READ = {"EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_WITH_A_SIGNATURE = ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "JPEG2000")


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_READ)


@cache
def suffixes() -> tuple[str, ...]:
    formats = {*_formats(), "MPO"}  # The JPEG plugin opens MPO.
    return tuple(end for end, name in Image.registered_extensions().items() if name in formats)


def has_image_header(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        start = file.read(16)
    _formats()
    return any(accepts(start) is True for n in _WITH_A_SIGNATURE if (accepts := Image.OPEN[n][1]))


@contextmanager
def open_image(file: File, limits: Limits) -> Iterator[Image.Image]:
    """Refuse an image that is too large from its header, before any of it is decoded."""
    source = io.BytesIO(file) if isinstance(file, bytes) else file
    usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, int(limits.megapixels * 1e6)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(source, formats=_formats()) as image:
                yield image
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise BadFile(
            f"has more than {limits.megapixels:g} million pixels; scale it down, or raise "
            "limits.megapixels"
        ) from error
    except UnidentifiedImageError as error:
        raise BadFile("is not an image that Pillow reads; save it as PNG or JPEG") from error
    finally:
        Image.MAX_IMAGE_PIXELS = usual
