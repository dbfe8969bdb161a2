"""OBJ, OFF and PLY: lists of points and of polygons.

trimesh is not used for these. It reads an OFF or PLY text that is cut short as a smaller mesh,
fails on some files that mix polygon sizes, and splits an OBJ's vertices at texture seams.
"""

import io
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.data.sources.meshes import triangles
from everyrank.utils.errors import BadFile
from everyrank.utils.text import TextOpener

Geometry = tuple[np.ndarray, np.ndarray]
_CUT_SHORT = "is cut short: it has less than its header declares"
_PLY_NAMES = "char uchar short ushort int uint float double"
_PLY_SIZED_NAMES = "int8 uint8 int16 uint16 int32 uint32 float32 float64"
_PLY_TYPES = dict(zip(f"{_PLY_NAMES} {_PLY_SIZED_NAMES}".split(), "bBhHiIfd" * 2, strict=True))


def _triangulated(points: list[Any], polygons: list[list[int]]) -> Geometry:
    if any(len(polygon) < 3 for polygon in polygons):
        raise BadFile("has a face with fewer than three corners")
    if any(len(point) != 3 for point in points):
        raise BadFile("has a vertex with fewer than three coordinates")
    if any(min(polygon) < 0 or max(polygon) >= len(points) for polygon in polygons):
        raise BadFile(f"has faces that point outside its {len(points)} vertices")
    vertices = np.array(points, float).reshape(-1, 3)
    return vertices, triangles.of_polygons(vertices, polygons)


def _lines(path: Path, texts: TextOpener) -> list[list[str]]:
    # Only comments and names can be other than ASCII, and neither is used.
    lines = texts.read(path, errors="replace").replace("\\\n", " ").split("\n")
    return [words for line in lines if (words := line.partition("#")[0].split())]


def read_obj(path: Path, texts: TextOpener) -> Geometry:
    points: list[list[str]] = []
    polygons = []
    for keyword, *values in _lines(path, texts):
        if keyword == "v":
            points.append(values[:3])
        elif keyword == "f":
            corners = [int(value.partition("/")[0]) for value in values]
            polygons.append([corner + (len(points) if corner < 0 else -1) for corner in corners])
    return _triangulated(points, polygons)


def read_off(path: Path, texts: TextOpener) -> Geometry:
    first, *lines = _lines(path, texts)
    if "OFF" not in first[0]:
        raise BadFile("does not start with OFF")
    # The counts may stand on the first line, in ModelNet even without a space.
    counts = " ".join(first).partition("OFF")[2].split() or lines.pop(0)
    vertices, faces = map(int, counts[:2])
    rows = lines[vertices : vertices + faces]
    if len(rows) < faces or any(len(row) <= int(row[0]) for row in rows):
        raise BadFile(f"is cut short: it declares {vertices:,} vertices and {faces:,} faces")
    polygons = [list(map(int, row[1 : int(row[0]) + 1])) for row in rows]
    return _triangulated([row[:3] for row in lines[:vertices]], polygons)


class _PlyText:
    """The values of an ASCII body."""

    def __init__(self, body: io.BytesIO, rows: int) -> None:
        lines = [
            words for line in body.read().splitlines() if (words := line.strip(b"\0\x1a").split())
        ]
        # With a line for each row, surplus values cannot shift the rows that follow.
        self._by_line, self._lines = len(lines) == rows, iter(lines)
        self._words: Iterator[bytes] = itertools.chain.from_iterable(lines)

    def start_row(self) -> None:
        if self._by_line:
            self._words = iter(next(self._lines))

    def take(self, kind: str, count: int) -> tuple[Any, ...]:
        if len(values := tuple(map(float, itertools.islice(self._words, count)))) < count:
            raise BadFile(_CUT_SHORT)
        return values

    def finish(self) -> None:
        if not self._by_line and next(self._words, b"").lstrip(b"-")[:1].isdigit():
            raise BadFile("has more values than its header declares; export it again")


class _PlyBinary:
    def __init__(self, body: io.BytesIO, layout: str) -> None:
        self._body, self._order = body, ">" if layout == "binary_big_endian" else "<"

    def start_row(self) -> None:
        """Rows follow each other without a mark."""

    def take(self, kind: str, count: int) -> tuple[Any, ...]:
        pattern = f"{self._order}{count}{_PLY_TYPES[kind]}"
        if len(data := self._body.read(size := struct.calcsize(pattern))) < size:
            raise BadFile(_CUT_SHORT)
        return struct.unpack(pattern, data)

    def finish(self) -> None:
        if self._body.read().strip(b"\0\r\n\x1a "):
            raise BadFile("has more values than its header declares; export it again")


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
    total = sum(rows for _, rows, properties in elements if properties)
    values = _PlyText(body, total) if layout == "ascii" else _PlyBinary(body, layout)
    points, polygons = [], []
    for element, rows, properties in elements:
        for _ in range(rows if properties else 0):
            values.start_row()
            row = {
                name: values.take(kind, int(values.take(counted[1], 1)[0]) if counted else 1)
                for *counted, kind, name in properties
            }
            if element == "vertex":
                points.append(row["x"] + row["y"] + row["z"])
            elif element == "face":
                polygons.append(list(map(int, row.get("vertex_indices") or row["vertex_index"])))
    values.finish()
    return _triangulated(points, polygons)
