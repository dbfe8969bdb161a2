"""An image of a mesh, for the report."""

import matplotlib
import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from everyrank.data.shards.codec import Sample
from everyrank.utils.figures import new_figure
from everyrank.utils.panels import Picture

_MOST_FACES = 20_000
_LONGEST_CAPTION = 80


def _draw(vertices: np.ndarray, faces: np.ndarray) -> Figure:
    """Draw the first frame from above and aside, with y up, and the nearest faces last."""
    points = vertices[0] if vertices.ndim == 3 else vertices
    view = np.array([[0.87, 0, -0.5], [-0.25, 0.87, -0.43], [0.43, 0.5, 0.75]])
    triangles = (points @ view.T)[faces[:: -(-len(faces) // _MOST_FACES)]]
    triangles = triangles[np.argsort(triangles[..., 2].mean(axis=1))]
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    facing = np.abs(normals[:, 2]) / (np.linalg.norm(normals, axis=1) + 1e-30)
    figure = new_figure(1.6, 1.6)
    axes = figure.subplots()
    colours = matplotlib.colormaps["Blues"](0.9 - 0.55 * facing)
    axes.add_collection(
        PolyCollection(list(triangles[..., :2]), color=colours, linewidth=0.2, rasterized=True)
    )
    axes.autoscale_view()
    axes.set_aspect("equal", "datalim")
    axes.set_axis_off()
    return figure


def picture_of(sample: Sample) -> Picture:
    caption = sample["caption"] or sample.get("source", "")
    return Picture(_draw(sample["vertices"], sample["faces"]), caption[:_LONGEST_CAPTION])
