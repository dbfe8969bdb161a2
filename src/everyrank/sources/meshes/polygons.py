"""OBJ, OFF and PLY: lists of points and of polygons.

trimesh is not used for these. It reads an OFF or PLY text that is cut short as a smaller mesh,
fails on some files that mix polygon sizes, and splits an OBJ's vertices at texture seams.
"""

import io
import itertools
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.errors import BadFile
from everyrank.text import Texts

Geometry = tuple[np.ndarray, np.ndarray]
_PLY_NAMES = "char uchar short ushort int uint float double"
_PLY_SIZED_NAMES = "int8 uint8 int16 uint16 int32 uint32 float32 float64"
_PLY_TYPES = dict(zip(f"{_PLY_NAMES} {_PLY_SIZED_NAMES}".split(), "bBhHiIfd" * 2, strict=True))


def _triangulated(points: list[Any], polygons: Iterable[list[int]]) -> Geometry:
    """Cut each polygon into a fan around its first corner."""
    triangles = []
    for polygon in polygons:
        if len(polygon) < 3:
            raise BadFile("has a face with fewer than three corners")
        triangles += [(polygon[0], *edge) for edge in itertools.pairwise(polygon[1:])]
    if any(len(point) != 3 for point in points):
        raise BadFile("has a vertex with fewer than three coordinates")
    return np.array(points, float).reshape(-1, 3), np.array(triangles, int).reshape(-1, 3)


def _lines(path: Path, texts: Texts) -> list[list[str]]:
    lines = texts.read(path).replace("\\\n", " ").split("\n")
    return [words for line in lines if (words := line.partition("#")[0].split())]


def read_obj(path: Path, texts: Texts) -> Geometry:
    points: list[list[str]] = []
    polygons = []
    for keyword, *values in _lines(path, texts):
        if keyword == "v":
            points.append(values[:3])
        elif keyword == "f":
            corners = [int(value.partition("/")[0]) for value in values]
            polygons.append([corner + (len(points) if corner < 0 else -1) for corner in corners])
    return _triangulated(points, polygons)


def read_off(path: Path, texts: Texts) -> Geometry:
    first, *lines = _lines(path, texts)
    if "OFF" not in first[0]:
        raise BadFile("does not start with OFF")
    # The counts may stand on the first line, in ModelNet even without a space.
    counts = " ".join(first).partition("OFF")[2].split() or lines.pop(0)
    vertices, faces = map(int, counts[:2])
    rows = lines[vertices : vertices + faces]
    if len(rows) < faces or any(len(row) <= int(row[0]) for row in rows):
        raise BadFile(f"is cut short: it declares {vertices:,} vertices and {faces:,} faces")
    polygons = (list(map(int, row[1 : int(row[0]) + 1])) for row in rows)
    return _triangulated([row[:3] for row in lines[:vertices]], polygons)


def _ply_values(layout: str, body: io.BytesIO) -> Callable[[str, int], tuple[Any, ...]]:
    """Return a function that reads the next so many values of a type."""
    words = iter(body.read().split() if layout == "ascii" else ())
    order = ">" if layout == "binary_big_endian" else "<"

    def take(kind: str, count: int) -> tuple[Any, ...]:
        if layout == "ascii":
            values = tuple(map(float, itertools.islice(words, count)))
            if len(values) == count:
                return values
        else:
            pattern = f"{order}{count}{_PLY_TYPES[kind]}"
            if len(data := body.read(size := struct.calcsize(pattern))) == size:
                return struct.unpack(pattern, data)
        raise BadFile("is cut short: it has less than its header declares")

    return take


def read_ply(path: Path) -> Geometry:
    body, layout = io.BytesIO(path.read_bytes()), ""
    elements: list[tuple[str, int, list[list[str]]]] = []
    while (words := (line := body.readline()).decode("latin-1").split())[:1] != ["end_header"]:
        match words:
            case ["format", name, *_]:
                layout = name
            case ["element", name, count]:
                elements.append((name, int(count), []))
            case ["property", *declaration]:
                elements[-1][2].append(declaration)
            case [] if not line:
                raise BadFile("has no whole PLY header")
    take = _ply_values(layout, body)
    points, polygons = [], []
    for element, rows, properties in elements:
        for _ in range(rows if properties else 0):
            row = {
                name: take(kind, int(take(counted[1], 1)[0]) if counted else 1)
                for *counted, kind, name in properties
            }
            if element == "vertex":
                points.append(row["x"] + row["y"] + row["z"])
            elif element == "face":
                polygons.append(list(map(int, row.get("vertex_indices") or row["vertex_index"])))
    return _triangulated(points, polygons)
