"""Cuts polygons into triangles that cover them exactly."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_ROUNDING = 1e-9


def _normals(corners: np.ndarray) -> np.ndarray:
    """Return each fan triangle's normal, as long as twice its area."""
    spokes = corners[:, 1:] - corners[:, :1]
    return np.cross(spokes[:, :-1], spokes[:, 1:])


def _turn(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    along, towards = second - first, third - first
    return along[..., 0] * towards[..., 1] - along[..., 1] * towards[..., 0]


def _is_ear(points: np.ndarray, ear: list[int], others: list[int]) -> bool:
    first, second, third = points[ear]
    if _turn(first, second, third) <= 0:
        return False
    rest = points[others]
    # An outline that runs to a hole and back passes through some points twice.
    rest = rest[~(rest[:, None] == points[ear]).all(axis=2).any(axis=1)]
    sides = [_turn(first, second, rest), _turn(second, third, rest), _turn(third, first, rest)]
    return not (np.min(sides, axis=0) >= 0).any()


def _clip_ears(corners: np.ndarray, normal: np.ndarray) -> list[list[int]]:
    axis = int(np.abs(normal).argmax())
    points = corners[:, [(axis + 1) % 3, (axis + 2) % 3]] * [np.sign(normal[axis]), 1]
    left, triangles = list(range(len(points))), []
    tried = 0
    while len(left) > 3 and tried < len(left):
        if _is_ear(points, left[:3], left[3:]):
            triangles.append(left[:3])
            del left[1]
            tried = 0
        else:
            tried += 1
        left.append(left.pop(0))
    # More than one triangle is left only of an outline that has no area, or crosses itself.
    return triangles + [[left[0], *left[at : at + 2]] for at in range(1, len(left) - 1)]


def of_equal_polygons(points: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """Return polygons x triangles x 3: a fan around the first corner, wherever that fits."""
    fan = [(0, corner, corner + 1) for corner in range(1, polygons.shape[1] - 1)]
    triangles = polygons[:, fan]
    if len(fan) > 1:
        corners = points[polygons].astype(np.float64)
        parts = _normals(corners)
        normals = parts.sum(axis=1)
        facing = (parts * normals[:, None]).sum(axis=2)
        for face in np.flatnonzero(facing.min(axis=1) < -_ROUNDING * facing.sum(axis=1)):
            triangles[face] = polygons[face][np.array(_clip_ears(corners[face], normals[face]))]
    return triangles


def of_polygons(points: np.ndarray, polygons: Sequence[list[int]]) -> np.ndarray:
    """Return the triangles of polygons of any sizes, in the polygons' order."""
    by_size: dict[int, list[int]] = defaultdict(list)
    for place, polygon in enumerate(polygons):
        by_size[len(polygon)].append(place)
    starts = np.cumsum([0, *(len(polygon) - 2 for polygon in polygons)])
    triangles = np.empty((starts[-1], 3), int)
    for size, places in by_size.items():
        cut = of_equal_polygons(points, np.array([polygons[place] for place in places]))
        triangles[starts[places][:, None] + np.arange(size - 2)] = cut
    return triangles
