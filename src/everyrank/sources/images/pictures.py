"""Pictures in one folder a class, brought to one size and one number of channels."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from everyrank.progress import say, warn
from everyrank.shards.codec import Sample
from everyrank.sources.base import Item, Rejected, Source, one_sample_each
from everyrank.sources.images.classes import ClassFolders
from everyrank.sources.images.settings import Images
from everyrank.sources.listing import with_suffix

# Formats that Pillow may lack are listed too: they are then rejected by name, not overlooked.
_SUFFIXES = ".png .jpg .jpeg .jfif .bmp .gif .webp .tif .tiff .ppm .pgm .avif .heic .heif"
_LONGEST_DEFAULT_SIDE = 224
_MOST_NAMED = 10
_GREY = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
_QUARTER_TURNS = (5, 6, 7, 8)


def _open(path: Path) -> Image.Image:
    # Other plugins are left out: one of them hands the file to Ghostscript.
    return Image.open(path, formats=("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF"))


def _header(path: Path) -> Sample:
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


def _size(dataset: Images, sizes: list[tuple[int, int]]) -> tuple[int, int]:
    if isinstance(wanted := dataset.image_size, int):
        return wanted, wanted
    if wanted:
        return wanted[1], wanted[0]
    width, height = (statistics.median_low(side) for side in zip(*sizes or [(1, 1)], strict=True))
    scale = min(1, _LONGEST_DEFAULT_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if names[_MOST_NAMED:] else "")


def open_pictures(dataset: Images, files: dict[str, Path]) -> Source:
    files = with_suffix(files, *_SUFFIXES.split())
    folders = ClassFolders(list(files))

    def survey(name: str, path: Path) -> Sample:
        return _header(path) | {"class": folders.of(name)}

    sizes, grey, found_classes, unreadable = [], True, set(), {}
    for item in one_sample_each(files, survey, dataset.limits):
        if isinstance(item, Rejected):
            unreadable[item.file] = item
        else:
            sizes.append(item.fields["size"])
            grey &= item.fields["grey"]
            found_classes.add(item.fields["class"])
    readable = {name: path for name, path in files.items() if name not in unreadable}
    classes = sorted(found_classes)
    say(f"{len(classes):,} classes: {_some(classes)}")
    if len(inner := folders.below_every_class()) > 1:
        warn(
            f"each class has the folders {_some(inner)}. If those are the classes, name the "
            "folders above them train, validation and test."
        )
    labels = {name: label for label, name in enumerate(classes)}
    size, channels = _size(dataset, sizes), dataset.channels or (1 if grey else 3)
    if resized := sum(found != size for found in sizes):
        say(f"scaling and cropping {resized:,} pictures to {size[1]} x {size[0]} (image_size)")

    def read(name: str, path: Path) -> Sample:
        return {"image": _pixels(path, size, channels), "label": labels[folders.of(name)]}

    def items() -> Iterator[Item | Rejected]:
        yield from unreadable.values()
        yield from one_sample_each(readable, read, dataset.limits)

    return Source(items(), len(files), {"classes": classes})
