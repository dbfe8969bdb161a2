"""Images inside Parquet or Arrow files, as Hugging Face's `datasets` stores them."""

import hashlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from everyrank.data.sources.base import Item, Origin, Reader, Rejected, Source, or_rejected
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.images import pictures
from everyrank.data.sources.images.label_file import LABEL_COLUMNS
from everyrank.data.sources.labels import in_class_order
from everyrank.data.sources.records import arrow
from everyrank.data.sources.records.base import find
from everyrank.data.sources.records.files import splits_of, with_format
from everyrank.utils.errors import BadFile, DataError, suggest

_ROWS_FOR_A_WORKER = 32


class _Columns(NamedTuple):
    image: str
    label: str | None
    classes: list[str]
    """The names behind the label's numbers, if the file has them."""
    to_split_by: list[str]


class _Row(NamedTuple):
    origin: Origin
    values: dict[str, Any]


def holding_images(reader: Reader, files: dict[str, Path]) -> dict[str, arrow.ArrowFile]:
    """Return the Parquet files if they are the data: image files in class folders come first."""
    found, named = with_format(files, arrow.SUFFIXES), reader.dataset.image_column
    folders = {PurePosixPath(n).parent for n in pictures.images_among(files if found else {})}
    if len(folders) > 1 and not named:
        return {}
    opened = {name: arrow.ArrowFile(reader, name, path) for name, path in found.items()}
    return opened if named or not folders or any(f.byte_columns for f in opened.values()) else {}


def _one_of(path: Path, likely: list[str], named: str | None, key: str, among: list[str]) -> str:
    if named and (column := find(named, among)):
        return column
    if named:
        raise DataError(f"{path}: {key}: '{named}' is no such column; {suggest(named, among)}")
    if len(likely) != 1:
        raise DataError(
            f"{path}: name the column to read with the dataset's {key}: one of "
            f"{abridged(likely or among, 12)}."
        )
    return likely[0]


def _columns_of(reader: Reader, file: arrow.ArrowFile) -> _Columns:
    dataset, path, stored, images = reader.dataset, file.path, file.columns, file.byte_columns
    if not images:
        raise DataError(
            f"{path}: none of its columns ({abridged(stored, 12)}) holds image files. Store each "
            "as bytes, as the Image feature of Hugging Face's datasets does."
        )
    image = _one_of(path, images, dataset.image_column, "image_column", images)
    others = [name for name in dict.fromkeys([*stored, *file.partition]) if name not in images]
    wanted = {part for name in dataset.split.columns for part in (name, name.partition(".")[0])}
    to_split_by = [name for name in others if name in wanted]
    if not reader.needs_labels:
        return _Columns(image, None, [], to_split_by)
    if not others:
        raise DataError(f"{path}: has no column of classes beside '{image}'. Add one.")
    classes = file.classes
    likely = [name for name in others if name.lower() in LABEL_COLUMNS]
    likely = likely or [name for name in others if name in classes]
    label = _one_of(path, likely, dataset.label_column, "label_column", others)
    return _Columns(image, label, classes.get(label, []), to_split_by)


def _rows(files: dict[str, arrow.ArrowFile], columns: dict[str, _Columns]) -> Iterator[_Row]:
    for name, file in files.items():
        own = columns[name]
        for number, values in file.records(columns=[own.image, own.label or "", *own.to_split_by]):
            assert isinstance(values, dict)
            yield _Row(Origin(name, number), file.partition | values)


def _file_in(row: _Row, columns: _Columns) -> bytes:
    cell = row.values[columns.image]
    data = cell["bytes"] if isinstance(cell, dict) else cell
    if not data and isinstance(cell, dict) and cell.get("path"):
        raise BadFile(
            f"holds only the path of its image, {cell['path']}; write the file with the images' "
            "bytes, or name the images' folder as the source"
        )
    if not data:
        raise BadFile(f"has no image in '{columns.image}'")
    return data


def _class_in(row: _Row, columns: _Columns) -> str:
    if columns.label is None:
        return ""
    value = row.values[columns.label]
    if value is None or value == "" or value != value or (columns.classes and value == -1):
        raise BadFile(f"has no class in '{columns.label}', as in a test set with hidden labels")
    if isinstance(value, float) and value.is_integer():  # pandas' integers, beside a null.
        value = int(value)
    if not isinstance(value, str | int):
        raise BadFile(f"has a {type(value).__name__} in '{columns.label}', and not one class")
    if not columns.classes or isinstance(value, str):
        return str(value).strip()
    if value not in range(len(columns.classes)):
        raise BadFile(f"has the class {value}, and the file names {len(columns.classes)} classes")
    return columns.classes[value]


def open_rows(reader: Reader, files: dict[str, arrow.ArrowFile]) -> Source:
    """Go through the rows twice: the images' common size is known only after all headers."""
    limits, splits = reader.dataset.limits, splits_of(reader, files)
    columns = {name: _columns_of(reader, file) for name, file in files.items()}

    def inspect(row: _Row) -> tuple[str, pictures.ImageInfo | Rejected]:
        own, place = columns[str(row.origin.file)], str(row.origin)
        return place, or_rejected(
            place, lambda: pictures.info_of(_file_in(row, own), _class_in(row, own), limits)
        )

    results = dict(reader.map(inspect, _rows(files, columns), _ROWS_FOR_A_WORKER))
    infos = {n: found for n, found in results.items() if isinstance(found, pictures.ImageInfo)}
    # The file's own numbering stays. A class that only some files name comes after the others.
    named = dict.fromkeys(name for own in columns.values() for name in own.classes)
    classes = [*named, *in_class_order({found.label for found in infos.values()} - set(named))]
    places = {name: place for place, name in enumerate(classes)}
    of_rows = {place: splits[place.rpartition(", row ")[0]] for place in infos}
    pixels_of = pictures.converter(reader, infos, of_rows)

    def item(row: _Row, label: str) -> Item:
        name = str(row.origin.file)
        data = _file_in(row, columns[name])
        fields = {"image": pixels_of(data), "label": places[label]}
        record = {column: row.values[column] for column in columns[name].to_split_by}
        identity = hashlib.sha256(data).hexdigest()
        return Item(fields, splits[name], identity, origin=row.origin, record=record)

    def read(row: _Row) -> Item | Rejected:
        found = results[place := str(row.origin)]
        if isinstance(found, Rejected):
            return found
        return or_rejected(place, lambda: item(row, found.label))

    items = reader.map(read, _rows(files, columns), _ROWS_FOR_A_WORKER)
    return Source(items, len(results), {"classes": classes}, files)
