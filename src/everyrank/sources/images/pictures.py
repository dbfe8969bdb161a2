"""Pictures in one folder a class, brought to one size and one number of channels."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from everyrank.errors import BadFile
from everyrank.progress import say
from everyrank.shards.codec import Sample
from everyrank.sources.base import Item, Rejected, Source, one_sample_each, split_named
from everyrank.sources.listing import with_suffix
from everyrank.study.datasets import Images

# Formats that Pillow may lack are listed too: they are then rejected by name, not overlooked.
_SUFFIXES = ".png .jpg .jpeg .jfif .bmp .gif .webp .tif .tiff .ppm .pgm .avif .heic .heif"
_LONGEST_DEFAULT_SIDE = 224
_GREY = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
_QUARTER_TURNS = (5, 6, 7, 8)


def _open(path: Path) -> Image.Image:
    # Other plugins are left out: one of them hands the file to Ghostscript.
    return Image.open(path, formats=("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF"))


def _header(name: str, path: Path) -> Sample:
    with _open(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return {"size": image.size[::-1] if turned else image.size, "grey": image.mode in _GREY}


def _pixels(path: Path, size: tuple[int, int], channels: int) -> np.ndarray:
    with _open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8 rather than scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(size[1], size[0], channels)


def _classes(names: list[str]) -> dict[str, str | None]:
    """A file's class is the first folder that is neither a split nor common to all files."""
    folders = {
        name: [part for part in name.split("/")[:-1] if not split_named(part)] for name in names
    }
    nested = [parts for parts in folders.values() if parts] or [[""]]
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*nested, strict=False))
    common = min(len(list(shared)), max(map(len, nested)) - 1)
    return {name: next(iter(parts[common:]), None) for name, parts in folders.items()}


def _size(dataset: Images, sizes: list[tuple[int, int]]) -> tuple[int, int]:
    if isinstance(wanted := dataset.image_size, int):
        return wanted, wanted
    if wanted:
        return wanted[1], wanted[0]
    width, height = (statistics.median_low(side) for side in zip(*sizes or [(1, 1)], strict=True))
    scale = min(1, _LONGEST_DEFAULT_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def open_pictures(dataset: Images, files: dict[str, Path]) -> Source:
    files = with_suffix(files, *_SUFFIXES.split())
    class_of = _classes(list(files))
    sizes, grey, unreadable = [], True, {}
    for item in one_sample_each(files, _header, dataset.limits):
        if isinstance(item, Rejected):
            unreadable[item.file] = item
        else:
            sizes.append(item.fields["size"])
            grey &= item.fields["grey"]
    readable = {name: path for name, path in files.items() if name not in unreadable}
    classes = sorted({found for name in readable if (found := class_of[name])})
    labels = {name: label for label, name in enumerate(classes)}
    size, channels = _size(dataset, sizes), dataset.channels or (1 if grey else 3)
    if resized := sum(found != size for found in sizes):
        say(f"scaling and cropping {resized:,} pictures to {size[1]} x {size[0]} (image_size)")

    def read(name: str, path: Path) -> Sample:
        if (found := class_of[name]) is None:
            raise BadFile("is in no class folder; move it into the folder of its class")
        return {"image": _pixels(path, size, channels), "label": labels[found]}

    def items() -> Iterator[Item | Rejected]:
        yield from unreadable.values()
        yield from one_sample_each(readable, read, dataset.limits)

    return Source(items(), len(files), {"classes": classes})
