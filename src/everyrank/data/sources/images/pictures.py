"""Images with their classes, brought to one size and one number of channels."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.limits import Limits
from everyrank.data.sources import pillow
from everyrank.data.sources.base import (
    Item,
    Reader,
    Rejected,
    Source,
    check_size,
    one_sample_each,
    or_rejected,
)
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.images import depth
from everyrank.data.sources.images.classes import ClassFolders
from everyrank.data.sources.images.label_file import LabelFile
from everyrank.data.sources.images.settings import Images
from everyrank.data.sources.labels import in_class_order
from everyrank.data.sources.named_splits import NamedSplits
from everyrank.utils.errors import BadFile, DataError
from everyrank.utils.findings.reading import (
    CLASS_FOLDERS,
    CLASS_FROM_FOLDER,
    FIRST_FRAME,
    PIXEL_RANGE,
)
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record

# Formats that Pillow may lack are listed too: they are then rejected by name, not overlooked.
_MORE_SUFFIXES = (".avif", ".heic", ".heif", ".jxl", ".webp", ".jp2")
_LONGEST_DEFAULT_SIDE = 224
_GREY = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
_QUARTER_TURNS = (5, 6, 7, 8)
Splits = dict[str, str | None]
"""The split in which the source puts each image."""


class ImageInfo(NamedTuple):
    label: str
    size: tuple[int, int]
    grey: bool
    is_animated: bool
    range: depth.Range | None
    """Of an image that is not of 8 bits."""


def _refuse_a_stack(image: Image.Image, pages: int) -> None:
    """A smaller second page is a thumbnail."""
    size = image.size
    image.seek(1)
    if image.width >= size[0] and image.height >= size[1]:
        raise BadFile(f"is a stack of {pages} pages; save each as a file, or write a Dataset")


def info_of(file: pillow.File, label: str, limits: Limits) -> ImageInfo:
    with pillow.open_image(file, limits) as image:
        is_deep, grey = depth.is_deep(image), image.mode in _GREY
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        size = (image.height, image.width) if turned else image.size
        # A camera's MPO has a preview as its second frame, and a PSD's frames are its layers.
        pages = 1 if image.format in ("MPO", "PSD") else getattr(image, "n_frames", 1)
        is_animated = pages > 1 and image.format in _ANIMATIONS
        if pages > 1 and not is_animated:
            _refuse_a_stack(image, pages)
    if not is_deep:
        return ImageInfo(label, size, grey, is_animated, None)
    if not np.isfinite(values := depth.read(file, limits)[0]).all():
        raise BadFile("has pixels that are NaN or infinite; give them a value")
    return ImageInfo(label, size, grey, is_animated, depth.range_of(values))


def _in_bytes(file: pillow.File, limits: Limits, scale: depth.Range | None) -> Image.Image:
    with pillow.open_image(file, limits) as image:
        if not (scale and depth.is_deep(image)):
            ImageOps.exif_transpose(image, in_place=True)
            return image
    values, alpha = depth.read(file, limits)
    scaled = depth.to_bytes(values, scale)
    return Image.fromarray(scaled if alpha is None else np.dstack([scaled, alpha]))


def fitted(image: Image.Image, size: tuple[int, int], channels: int) -> np.ndarray:
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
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


def _scale_as_trained(reader: Reader, record: Record, ranges: list[depth.Range]) -> depth.Range:
    ends = record.get("pixel_range") or reader.dataset.pixel_range
    if not ends:
        raise DataError(
            f"{reader.dataset.source}: {len(ranges):,} images are not of 8 bits, and the run "
            "has no scale for such. Give the values that are black and white, as in  "
            "pixel_range: [0, 65535]"
        )
    scale = depth.common_range(ranges, ends)
    if clipped := sum(found.low < scale.low or found.high > scale.high for found in ranges):
        PIXEL_RANGE.report(
            f"{clipped:,} images have values outside the run's range, {scale.low:g} to "
            f"{scale.high:g}. Those values are clipped."
        )
    return scale._replace(of_integers=record.get("pixel_range_of_integers", scale.of_integers))


def _scale(reader: Reader, infos: dict[str, ImageInfo], splits: Splits) -> depth.Range | None:
    deep = {name: info.range for name, info in infos.items() if info.range}
    ranges, record = list(deep.values()), reader.trained_on

    def range_of(training: set[str]) -> depth.Range:
        own = [found for name, found in deep.items() if name in training]
        return depth.common_range(own or ranges, reader.dataset.pixel_range)

    if record and "pixel_range" in record and (plain := len(infos) - len(ranges)):
        PIXEL_RANGE.report(
            f"{plain:,} images are of 8 bits, and are taken as they are. The run scaled its "
            f"deeper ones from the range {record['pixel_range']}."
        )
    if not ranges:
        return None
    if record:
        scale = _scale_as_trained(reader, record, ranges)
    else:
        scale = range_of(reader.training or {n for n in deep if splits[n] in (None, "train")})
        reader.must_read_again = lambda training: range_of(training) != scale
    reader.facts["pixel_range"] = [scale.low, scale.high]
    reader.facts["pixel_range_of_integers"] = scale.of_integers
    span = f"{scale.low:g} to {scale.high:g}"
    echo(f"scaling {len(ranges):,} images from {span} to 8 bits (pixel_range)")
    if flat := depth.count_flattened(ranges, scale):
        PIXEL_RANGE.report(
            f"{flat:,} images use so little of the range {span} that they are nearly flat in "
            "8 bits. If outliers widen that range, set  pixel_range: [low, high]"
        )
    return scale


def _warn_of_folders(reader: Reader, folders: ClassFolders, classes: list[str]) -> None:
    if len(classes) == 1 and not reader.trained_on:
        CLASS_FOLDERS.report(
            f"all images are in the folder '{classes[0]}'. If a table lists their classes, "
            "name it with  labels: labels.csv"
        )
    if len(inner := folders.below_every_class()) > 1 and not reader.dataset.split.group_by:
        CLASS_FOLDERS.report(
            f"each class has the folders {abridged(inner, 10)}. If those are the classes, name the "
            "folders above them train, validation and test."
        )


def converter(
    reader: Reader, infos: dict[str, ImageInfo], splits: Splits
) -> Callable[[pillow.File], np.ndarray]:
    """Return what brings each of these images to their common size, channels and 8 bits."""
    dataset = reader.dataset
    if animated := [name for name, info in infos.items() if info.is_animated]:
        FIRST_FRAME.report(f"only the first frame is read of {abridged(animated)}.")
    scale = _scale(reader, infos, splits)
    size = _size(dataset, [info.size for info in infos.values()])
    channels = dataset.channels or (1 if all(info.grey for info in infos.values()) else 3)
    if resized := sum(info.size != size for info in infos.values()):
        echo(f"scaling and cropping {resized:,} images to {size[1]} x {size[0]} (image_size)")
    return lambda file: fitted(_in_bytes(file, dataset.limits, scale), size, channels)


def images_among(files: dict[str, Path]) -> dict[str, Path]:
    suffixes = pillow.suffixes() + _MORE_SUFFIXES
    return {
        name: path
        for name, path in files.items()
        if name.lower().endswith(suffixes) or pillow.has_image_header(path)
    }


def open_image_files(reader: Reader, files: dict[str, Path]) -> Source:
    dataset, pictures = reader.dataset, images_among(files)
    listed = LabelFile(reader, files, list(pictures)) if dataset.labels else None
    if listed:
        pictures = {name: path for name, path in pictures.items() if listed.covers(name)}
    labels = listed or ClassFolders(list(pictures))

    def inspect(name: str) -> ImageInfo:
        label = labels.of(name) if reader.needs_labels else ""
        check_size(pictures[name], dataset.limits.member_bytes)
        return info_of(pictures[name], label, dataset.limits)

    results = list(reader.map(lambda name: or_rejected(name, partial(inspect, name)), pictures))
    infos = {n: s for n, s in zip(pictures, results, strict=True) if isinstance(s, ImageInfo)}
    rejected = [result for result in results if isinstance(result, Rejected)]
    rejected += listed.rejected if listed else []
    found = {info.label for info in infos.values()}
    classes = in_class_order(found) if listed else sorted(found)
    if isinstance(labels, ClassFolders) and reader.needs_labels:
        _warn_of_folders(reader, labels, classes)
    elif listed and listed.by_folder:
        CLASS_FROM_FOLDER.report(
            f"{len(listed.by_folder):,} images are not in the labels file, and take their class "
            f"from their folder: {abridged(listed.by_folder)}."
        )
    places = {name: place for place, name in enumerate(classes)}
    named, own = NamedSplits(infos), listed.splits if listed else {}
    pixels_of = converter(reader, infos, {n: own.get(n) or named.of(n) for n in infos})

    def read(name: str, path: Path) -> Sample:
        return {"image": pixels_of(path), "label": places[infos[name].label]}

    def items() -> Iterator[Item | Rejected]:
        yield from rejected
        readable = {name: pictures[name] for name in infos}
        yield from one_sample_each(reader, readable, read, own)

    files_read = [*pictures, *(listed.files if listed else [])]
    return Source(items(), len(infos) + len(rejected), {"classes": classes}, files_read)
